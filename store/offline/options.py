"""The options that settle what an offline file leaves open."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from replaystore.store.errors import InvalidError

ROLES = (
    "obs",
    "next_obs",
    "action",
    "reward",
    "terminated",
    "truncated",
    "done",
    "first",
    "episode",
    "t",
    "agent",
    "policy",
)


@dataclass(frozen=True)
class ImportOptions:
    """The same on the command line, in `import_source`, in `open_input` and under `input_config:`."""

    env: str | None = None
    """A Gymnasium id. It gives the spaces, the action bounds and the step limit."""

    max_episode_steps: int | None = None
    """An episode that ends at this length without a flag of its own for it ran into the time limit."""

    actions_normalized: bool | None = None
    """Whether stored actions are in [-1, 1] and must be scaled to the bounds. None is the format's default."""

    columns: Mapping[str, str | Sequence[str]] | None = None
    """Which column plays which role. Several names, or a pattern with `*`, are joined; "none" leaves a role empty."""

    policy: str | None = None
    """Read only this policy's agents."""

    skip_damaged: bool = False
    """Import the sound episodes of a damaged source, and count the rest."""

    def __post_init__(self) -> None:
        for name, kind, wanted in (
            ("env", str, "a Gymnasium id"),
            ("max_episode_steps", int, "a whole number"),
            ("actions_normalized", bool, "true or false"),
            ("policy", str, "a policy's name"),
            ("skip_damaged", bool, "true or false"),
        ):
            value = getattr(self, name)
            if value is not None and type(value) is not kind:
                raise InvalidError(f"{name} must be {wanted}, not {value!r}.")
        if self.max_episode_steps is not None and self.max_episode_steps < 1:
            raise InvalidError(f"max_episode_steps must be at least 1, not {self.max_episode_steps}.")
        if not isinstance(self.columns, Mapping | None):
            raise InvalidError(f"columns must map roles to names, such as {{obs: state}}, not {self.columns!r}.")
        for role, names in (self.columns or {}).items():
            _check_known("role", role, ROLES)
            if not isinstance(names, Sequence | None) or not all(isinstance(name, str) for name in names or ()):
                raise InvalidError(f"columns: {role} must be a name or a list of names, not {names!r}.")

    @property
    def mapping(self) -> dict[str, tuple[str, ...]]:
        """`columns` with every value a tuple, which is empty for a role that is switched off."""
        return {role: _names(names) for role, names in (self.columns or {}).items()}


_NAMES = tuple(field.name for field in fields(ImportOptions))


def parse_options(given: Mapping[str, Any]) -> ImportOptions:
    for name in given:
        _check_known("import option", name, _NAMES)
    return ImportOptions(**given)


def options_by_source(input_config: Mapping[str, Any], sources: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each source's own options, which `input_config` holds under the source's name. It checks the shared ones too."""
    own: dict[str, dict[str, Any]] = {source: {} for source in sources}
    for name, value in input_config.items():
        if name in _NAMES:
            continue
        if name not in own and not isinstance(value, Mapping):
            _check_known("import option", name, _NAMES)
        _check_known("import option or source", name, [*_NAMES, *own])
        if not isinstance(value, Mapping):
            raise InvalidError(f"input_config: {name} must map options to values, as in {{max_episode_steps: 200}}.")
        parse_options(value)
        own[name] = dict(value)
    parse_options(shared_options(input_config))
    return own


def shared_options(input_config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in input_config.items() if name in _NAMES}


def _names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    if isinstance(names, str):
        names = [] if names.strip().lower() == "none" else names.split(",")
    return tuple(name.strip() for name in names or () if name.strip())


def _check_known(what: str, name: object, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, 1, 0.4)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise InvalidError(f"Unknown {what} {name!r}.{hint} The choices are {', '.join(known)}.")
