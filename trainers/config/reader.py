"""From a file or a mapping, with overrides, to the checked configuration of each trial."""

import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError

from replaystore.store.errors import InvalidError
from replaystore.trainers.config.aliases import ALIASES, rename
from replaystore.trainers.config.mistakes import check_stop, explain, fields_of, suggestion
from replaystore.trainers.config.options import CONFIGS, Config, OffPolicyConfig, OnPolicyConfig
from replaystore.trainers.config.parsing import parse, plain, read_file
from replaystore.trainers.config.user_classes import import_class, is_users, name_of

MAX_TRIALS = 10_000
_PATHS = ("run_dir", "initial_policy", "from_checkpoint", "backup", "replay_buffer_config.path")

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Trial:
    """One run. `varied` holds its value of each option that a grid search varies, and is empty outside one."""

    config: Config
    varied: dict[str, Any]


def read_trials(source: ConfigSource, overrides: Overrides = ()) -> list[Trial]:
    """Every trial that the configuration asks for, all checked before any runs."""
    if isinstance(source, Mapping):
        options, name = plain(_with_names(source), "The configuration"), None
    else:
        options, name = read_file(Path(source)), Path(source).stem
    rename(options)
    for key, value in _pairs(overrides):
        _override(options, _key_path(key), value)
    if options.get("run_dir") is None:
        options["run_dir"] = f"runs/{name or _folder_name([options.get('algorithm'), options.get('env')], '-')}"
    axes = dict(_grid_axes(options, ()))
    if not axes:
        return [Trial(validate(options), {})]
    if (count := math.prod(map(len, axes.values()))) > MAX_TRIALS:
        raise InvalidError(f"The grid_search has {count:,} combinations; the most is {MAX_TRIALS:,}.")
    return [_trial(options, dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


def validate(options: dict[str, Any], kind: type[Config] | None = None) -> Config:
    """Without `kind`, this imports a user's algorithm, whose class says what its options are."""
    if kind is None:
        config = validate(options, _config_class(options))
        if is_users(config.algorithm):
            _check_own_options(config)
        return config
    try:
        config = kind.model_validate(options)
    except ValidationError as error:
        raise InvalidError(explain(error, kind)) from None
    check_stop(config)
    return config


def _check_own_options(config: Config) -> None:
    try:
        validate_saved(config.model_dump(mode="json"))
    except InvalidError as error:
        raise InvalidError(
            f"{type(config).__name__} lets an option that it inherits take other values than ours does, so the run "
            f"could not be read back. Give yours another name. {error}"
        ) from None


class _UnimportedOffPolicy(OffPolicyConfig):
    """Stands in for the options of a user's algorithm, and keeps those that it does not know as they are."""

    model_config = ConfigDict(extra="allow")


class _UnimportedOnPolicy(OnPolicyConfig):
    model_config = ConfigDict(extra="allow")


def validate_saved(options: dict[str, Any]) -> Config:
    """The options in a run's folder. This imports nothing."""
    if not is_users(options.get("algorithm")):
        return validate(options)
    return validate(options, _UnimportedOffPolicy if "training_intensity" in options else _UnimportedOnPolicy)


def revalidate(saved: Config, kind: type[Config], later: Config | None = None) -> Config:
    """Saved options under their algorithm's own class, which may have lost some since, or gained those of `later`."""
    if type(saved) is kind:
        return saved
    known = {field.alias or name for name, field in kind.model_fields.items()}
    gained = later.model_dump(mode="json", exclude_unset=True) if later else {}
    options = gained | saved.model_dump(mode="json", exclude_unset=True)
    return validate({name: value for name, value in options.items() if name in known}, kind)


def _config_class(options: dict[str, Any]) -> type[Config]:
    algorithm = options.get("algorithm")
    if kind := CONFIGS.get(str(algorithm).lower()):
        return kind
    if is_users(algorithm):
        own = getattr(import_class(str(algorithm), "algorithm"), "config_class", None)
        if own is None:
            raise InvalidError(f"algorithm: {algorithm} is not a subclass of replaystore.trainers.Learner.")
        if not (isinstance(own, type) and issubclass(own, OffPolicyConfig | OnPolicyConfig)):
            raise InvalidError(f"algorithm: {algorithm}.config_class must extend OffPolicyConfig or OnPolicyConfig.")
        for name in ALIASES.keys() & dict(fields_of(own)):
            raise InvalidError(f"{own.__name__}.{name} is another name for {ALIASES[name]}. Give yours another name.")
        return own
    choices = ", ".join(CONFIGS)
    if algorithm is not None:
        hint = suggestion(str(algorithm), CONFIGS) or " Name your own as MODULE:CLASS."
        raise InvalidError(f"algorithm: {algorithm} is not one of {choices}.{hint}")
    near = next((key for key in options if suggestion(key, ["algorithm"])), None)
    typo = f"{near} is not an option. Did you mean algorithm? " if near and near != "algorithm" else ""
    raise InvalidError(f"{typo}The configuration needs `algorithm`: one of {choices}.")


def _with_names(options: Mapping[str, Any]) -> dict[str, Any]:
    """From Python, an algorithm or a wrapper may be the class itself."""

    def named(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name_of(key): item if key != "grid_search" else named(item) for key, item in value.items()}
        return [named(item) for item in value] if isinstance(value, list | tuple) else name_of(value)

    return {key: named(value) if key in ("algorithm", "wrappers") else value for key, value in options.items()}


def _pairs(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from plain(_with_names(overrides), "The overrides").items()
        return
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise InvalidError(f"{override} is not KEY=VALUE. Write an override like lr=1e-3, with no spaces round =.")
        key = key.strip()
        is_path = key in _PATHS and text != "null"
        yield key, text if is_path and not text.startswith("{") else parse(text, f"The value of {key}")


def _key_path(key: str) -> KeyPath:
    group, dot, rest = key.partition(".")
    key = ALIASES.get(group, group) + dot + rest if group in ("model_config", "input_") else key
    key = ALIASES.get(key, key)
    # The keys of these two are file names and metric names, which have dots of their own.
    return tuple(key.split(".", 1 if key.startswith(("input.", "stop.")) else -1))


def _override(options: dict[str, Any], path: KeyPath, value: Any) -> None:
    """A group may name options that live outside it, as `stop.timesteps_total` does `steps`. Those are replaced too."""
    alone: dict[str, Any] = {}
    _assign(alone, path, plain(value, "The overrides"))
    rename(alone)
    for name in alone.keys() - {path[0]} if len(path) == 1 else ():
        options.pop(name, None)
    _assign(options, path, value)
    rename(options)


def _assign(options: dict[str, Any], path: KeyPath, value: Any) -> None:
    for key in path[:-1]:
        if options.get(key) is None:
            options[key] = {}
        if not isinstance(options[key], dict):
            raise InvalidError(f"Cannot set {'.'.join(path)}: {key} is {options[key]}, not a group of options.")
        options = options[key]
    options[path[-1]] = value


def _grid_axes(options: dict[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, list[Any]]]:
    for key, value in options.items():
        if not isinstance(value, dict):
            continue
        if "grid_search" not in value:
            yield from _grid_axes(value, (*path, key))
            continue
        name, values = ".".join((*path, key)), value["grid_search"]
        if len(value) > 1 or not isinstance(values, list) or not values:
            raise InvalidError(f"{name}: write a grid as {{grid_search: [a, b]}}, with at least one value.")
        if name == "run_dir" or len({json.dumps(item) for item in values}) < len(values):
            raise InvalidError(f"{name}: each trial needs its own folder in one run_dir, so values may not repeat.")
        yield (*path, key), values


def _trial(options: dict[str, Any], choice: dict[KeyPath, Any]) -> Trial:
    options = plain(options, "The configuration")
    for path, value in choice.items():
        _assign(options, path, plain(value, "The configuration"))
    rename(options)
    varied = {".".join(path): value for path, value in choice.items()}
    config = validate(options)
    name = _folder_name([f"{key}={value}" for key, value in sorted(varied.items())], ",")
    places = {"run_dir": os.path.join(config.run_dir, name)}
    if config.backup:
        places["backup"] = os.path.join(config.backup, name)
    return Trial(config.model_copy(update=places), varied)


def _folder_name(parts: list[Any], separator: str) -> str:
    """Readable and safe in a path. Where that loses anything, a digest keeps different names apart."""
    exact = separator.join(str(part) for part in parts if part is not None)
    safe = re.sub(r"[^A-Za-z0-9_=,.+-]+", "_", exact)[:100]
    return safe if safe == exact else f"{safe.rstrip('_')}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"
