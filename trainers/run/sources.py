"""Opening the stores that a run learns from: its own, and those of its offline input."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from replaystore.store import Store
from replaystore.store.errors import InvalidError, NotFoundError
from replaystore.store.paths import OWN_STEPS, store_of
from replaystore.trainers.config.mistakes import suggestion
from replaystore.trainers.config.options import Config
from replaystore.trainers.networks.encoders import Blueprint
from replaystore.trainers.networks.policies import STATE
from replaystore.trainers.run.folder import Record

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_NOTES = 5


def open_inputs(config: Config, wanted: tuple[Space, Space] | None, stack: ExitStack) -> dict[str, Store]:
    """Every source but the run's own store, in the spaces `wanted`, or else in those of the first."""
    stores = {}
    for source in (name for name in config.input if name != OWN_STEPS):
        from replaystore.store.offline import open_input

        observation_space, action_space = wanted or (None, None)
        options = {"progress": _Notes(source), **_import_options(config, source)}
        try:
            store = open_input(source, observation_space=observation_space, action_space=action_space, **options)
        except NotFoundError as error:
            raise NotFoundError(f"input: {error}{suggestion(source, [OWN_STEPS])}") from None
        stores[source] = stack.enter_context(store)
        wanted = store.observation_space, store.action_space
    return stores


def first_input(folder: Path) -> tuple[str, Store]:
    """The name and the store of a run's first input, as the run itself reads it."""
    record = Record.load(folder)
    name, share = next(iter(record.config.input.items()))
    others = record.config.input.keys() - {name}
    options = {key: value for key, value in record.config.input_config.items() if key not in others}
    config = record.config.model_copy(update={"input": {name: share}, "input_config": options})
    return name, open_inputs(config, (record.observation_space, record.action_space), ExitStack())[name]


def _import_options(config: Config, source: str) -> dict[str, Any]:
    """A store knows its units and its endings, whatever must be said about the files that it is mixed with."""
    from replaystore.store.offline.options import options_by_source, shared_options

    own = options_by_source(config.input_config, config.input)[source]
    if store_of(Path(source)):
        if config.actions_in_input_normalized and "actions_normalized" not in own:
            force = f"input_config: {{{source}: {{actions_normalized: true}}}}"
            log.info(f"{source} is a store, so its actions are taken as they are. To scale them too, set {force}.")
        return own
    options: dict[str, Any] = {"actions_normalized": config.actions_in_input_normalized}
    # Files often mark a time limit as a termination. The environment's own limit tells the two apart.
    if limit := config.env_config.get("max_episode_steps") or _registered_limit(config.env) or config.horizon:
        options["max_episode_steps"] = limit
    return options | shared_options(config.input_config) | own


def _registered_limit(env: str | None) -> int | None:
    from gymnasium import registry

    spec = registry.get((env or "").rpartition(":")[2])
    return spec.max_episode_steps if spec else None


class _Notes:
    """Says now and then how far a long conversion is."""

    def __init__(self, source: str) -> None:
        self._source, self._last = source, time.monotonic()

    def __call__(self, done: float, total: float | None = None, note: str = "") -> None:
        if time.monotonic() - self._last > _SECONDS_BETWEEN_NOTES:
            self._last = time.monotonic()
            log.info(f"Converting {self._source}: {f'{done / total:.0%}' if total else f'{done:,.0f}'} {note}".rstrip())


def open_own_store(blueprint: Blueprint, state_size: int, record: Record | None) -> Store:
    config, options = blueprint.config, blueprint.config.replay_buffer_config
    path = Path(options.path or Path(config.run_dir) / "store")
    exists = (path / "zarr.json").exists()
    moved = InvalidError(
        f"The run in {config.run_dir} kept its steps in {record and Path(config.run_dir) / str(record.store)}, and "
        f"{path} is not that store. Point replay_buffer_config.path at it, or start a new run with another run_dir."
    )
    if record and not exists:
        raise moved
    unless_given = None if exists else config.default_capacity
    capacity = options.capacity if "capacity" in options.model_fields_set else unless_given
    extras = {STATE: spaces.Box(-np.inf, np.inf, (state_size,), np.float32)} if state_size and not exists else None
    store = Store(path, blueprint.observation_space, blueprint.action_space, capacity=capacity, extras=extras)
    if record and store.uuid != record.store_uuid and not store.counter(f"run-{record.id}"):  # a repaired one has it
        store.close()
        raise moved
    if foreign := [name for name in store.extra_spaces if name != STATE]:
        log.warning(f"{path} has extra columns that this run knows nothing of, and fills with 0: {', '.join(foreign)}.")
    return store
