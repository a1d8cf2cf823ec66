"""Where a buffer's steps come from: its own store, and any offline input."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import Space

from replaystore.sampler import Mix, Prioritized, Sampler, Uniform
from replaystore.sampler.windows import Window
from replaystore.store import InvalidError, NotFoundError, Store
from replaystore.store.values import plain_tags, real_number, whole_number

OWN_STEPS = "sampler"

log = logging.getLogger(__name__)


def absolute(path: Any, label: str) -> str:
    """Saved buffers and checkpoints are loaded from other working folders."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidError(f"{label} must be the path of a folder or file, such as 'replay.zarr', not {path!r:.80}")
    return str(Path(path).expanduser().absolute())


def input_weights(input: Any) -> dict[str, float]:
    if input is None:
        return {OWN_STEPS: 1.0}
    if not isinstance(input, Mapping):
        raise InvalidError(f"input must be like {{'demos.zarr': 0.5, '{OWN_STEPS}': 0.5}}, not {input!r:.80}")
    weights = {
        name if name == OWN_STEPS else absolute(name, "a key of input"): real_number(weight, f"input[{name!r}]", 0)
        for name, weight in input.items()
    }
    if not any(weights.values()):
        raise InvalidError("no source in input has a weight above 0; give one a share, or leave input out")
    return weights


def _import_options(input_config: Mapping[Any, Any], input: Mapping[Any, Any]) -> dict[str, dict[str, Any]]:
    """For each offline source, by its absolute path."""
    names = [str(name) for name in input if name != OWN_STEPS]
    if not names:
        return {}
    from replaystore.store.offline.options import options_by_source, shared_options

    config = {str(name): value for name, value in input_config.items()}
    own = options_by_source(config, names)
    return {absolute(name, "a key of input"): shared_options(config) | own[name] for name in names}


class Sources:
    """Nothing is created or converted before `open`: libraries build a buffer even to load a model for playing.

    It pickles as its settings.
    """

    def __init__(self, path: Any, capacity: int, tags: Any, input: Any, input_config: Mapping[str, Any] | None) -> None:
        self.path, self.capacity = absolute(path, "path"), whole_number(capacity, "the buffer's size")
        self.tags, self._weights = plain_tags(tags), input_weights(input)
        self._options = _import_options(input_config or {}, input or {})
        self._uuid: str | None = None
        self._store: Store | None = None
        self._inputs: dict[str, Store] = {}
        self._samplers: list[Sampler] = []

    def existing(self) -> Store | None:
        """The buffer's own store, if anyone has created it."""
        if self._store is None and Path(self.path, "zarr.json").exists():
            self._store = Store(self.path)
        if self._uuid is not None and self._uuid != (self._store and self._store.uuid):
            raise NotFoundError(
                f"the store that held this buffer's steps is no longer at {self.path}; move it back, or make a new "
                "buffer with the path where it is now"
            )
        self._uuid = self._store.uuid if self._store else None
        return self._store

    def open(self, observation_space: Space, action_space: Space) -> Store:
        """A store that exists keeps its capacity, so that a library's default size never evicts anyone's steps."""
        spaces: dict[str, Any] = {"observation_space": observation_space, "action_space": action_space}
        for source in self._weights.keys() - self._inputs.keys() - {OWN_STEPS}:
            from replaystore.store.offline import open_input

            self._inputs[source] = open_input(source, **spaces, **self._options[source])
        if store := self.existing():
            Store(self.path, observation_space, action_space, readonly=True).close()  # refuses other spaces
        else:
            store = Store(self.path, observation_space, action_space, capacity=self.capacity)
        if store.capacity != self.capacity:
            kept = f"its capacity of {store.capacity:,}" if store.capacity else "growing without a limit"
            log.warning(f"{self.path} keeps {kept}, not the buffer's {self.capacity:,}; Store.resize() changes that.")
        self._store, self._uuid = store, store.uuid
        return store

    def mix(self, selection: Uniform | Prioritized, window: Window, seed: int) -> Mix | Sampler:
        """Call `open` first. Offline input is read-only, and is drawn uniformly."""
        assert self._store is not None
        samplers = {
            name: Sampler(self._store, selection, window, seed=seed)
            if name == OWN_STEPS
            else Sampler(self._inputs[name], Uniform(), window, seed=seed + 1 + number)
            for number, name in enumerate(self._weights)
        }
        self._samplers += samplers.values()
        if list(samplers) == [OWN_STEPS]:
            return samplers[OWN_STEPS]
        return Mix({name: (sampler, self._weights[name]) for name, sampler in samplers.items()})

    def close_samplers(self) -> None:
        while self._samplers:
            self._samplers.pop().close()

    def close(self) -> None:
        self.close_samplers()
        for store in filter(None, [self._store, *self._inputs.values()]):
            store.close()
        self._store, self._inputs = None, {}

    def __getstate__(self) -> dict[str, Any]:
        if self._store is not None:
            self._store.sync()  # whoever saves a buffer expects it to be as safe as a file
        return {**self.__dict__, "_store": None, "_inputs": {}, "_samplers": []}
