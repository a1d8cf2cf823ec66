"""A run's policy and environment, from its folder. What the folder names is imported only if the user names it too."""

import dataclasses
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from gymnasium import Env, Space
from gymnasium.spaces import Box

from replaystore.store.errors import InvalidError, NotFoundError
from replaystore.store.spaces import leaf_spaces
from replaystore.trainers.algorithms.catalogue import learner_class
from replaystore.trainers.algorithms.learner import attributes_by_module, load_by_module
from replaystore.trainers.collection.environments import EnvFactory, EnvMaker, imports_code
from replaystore.trainers.collection.wrappers import Wrapped, Wrapper, WrapperState
from replaystore.trainers.config.options import Config
from replaystore.trainers.config.reader import revalidate
from replaystore.trainers.config.sections import name_and_arguments
from replaystore.trainers.config.user_classes import is_imported, is_users, name_of
from replaystore.trainers.networks import Blueprint, Policy
from replaystore.trainers.networks.encoders import NetworkFactory
from replaystore.trainers.run.checkpoints import Checkpoints, policy_of
from replaystore.trainers.run.folder import RunRecord
from replaystore.trainers.run.random_states import keeping_random_state
from replaystore.trainers.run.recovery.kept_checkpoints import load_kept, run_and_step
from replaystore.trainers.run.warm_start import policy_weights

Named = str | type
"""`MODULE:CLASS`, or the class."""


class Trained:
    """The latest policy of `RUN`, or that of `RUN@STEP`."""

    def __init__(self, path: Path, algorithm: Named | None, wrappers: Named | Sequence[Named]) -> None:
        self.folder, self.step = run_and_step(path)
        self.record = RunRecord.load(self.folder)
        config = self.record.config
        self._own = {"algorithm": [config.algorithm], "wrapper": [name_and_arguments(e)[0] for e in config.wrappers]}
        self._named = {
            "algorithm": [name_of(algorithm)] if algorithm else [],
            "wrapper": [name_of(each) for each in ([wrappers] if isinstance(wrappers, str | type) else wrappers)],
        }
        for option, named in self._named.items():
            self._check_named(option, named, self._own[option])

    def _check_named(self, option: str, named: list[str], own: list[str]) -> None:
        for name in named:
            if name not in own and not (is_users(name) and _class_in(name) in map(_class_in, filter(is_users, own))):
                has = ", ".join(own) or "none"
                raise InvalidError(f"The run in {self.folder} has no {option} {name}. It has {has}.")

    def _untrusted(self, option: str) -> list[str]:
        """What the run names for this option that would be imported unasked."""
        config = self.record.config
        if option == "env":
            return [config.env] if "env" not in self.record.code and config.env and imports_code(config.env) else []
        return [name for name in self._own[option] if _trusted(name, self._named[option]) is None]

    def _naming(self, *options: str) -> tuple[list[str], list[str]]:
        """The flags, and Python's keywords, that would make these options trusted."""
        flags, keywords = [], []
        for option in options:
            if names := [name.replace("__main__:", "MODULE:") for name in dict.fromkeys(self._untrusted(option))]:
                flags += [f"--{option} {shlex.quote(name)}" for name in names]
                keywords.append(f"wrappers={names!r}" if option == "wrapper" else f"{option}={names[0]!r}")
        return flags, keywords

    def _refuse(self, *options: str) -> NoReturn:
        """For all of these options at once, so that one more try is enough."""
        flags, keywords = self._naming(*options)
        raise InvalidError(
            "This run names code of its own, and importing a module runs it. If you trust that code, name it "
            f"yourself: {' '.join(flags)}, or {', '.join(keywords)} from Python."
        )

    @cached_property
    def _checkpoint(self) -> dict[str, Any] | None:
        """The attributes of wrappers and of a user's policy must be of the weights' moment, as a checkpoint's are."""
        config = self.record.config
        if self.step is not None:
            return load_kept(self.folder, self.step)
        if not (config.wrappers and config.collects):
            return Checkpoints(self.folder).newest() if is_users(config.algorithm) else None
        if (checkpoint := Checkpoints(self.folder).newest()) is None:
            raise NotFoundError(f"{self.folder} has no checkpoint, and the state of its wrappers would be there.")
        return checkpoint

    @property
    def wrapper_state(self) -> WrapperState:
        return next(iter((self._checkpoint or {}).get("wrappers", ())), None) or []

    def policy(self, network: NetworkFactory | None) -> Policy:
        record = self.record
        if ("network" in record.code) != (network is not None):
            was = "with a network of your own. From Python, pass it as" if network is None else "without a"
            raise InvalidError(f"The run in {self.folder} was trained {was} `network`.")
        if (name := _trusted(record.config.algorithm, self._named["algorithm"])) is None:
            self._refuse("algorithm")
        kind = learner_class(name)
        config = revalidate(record.config, kind.config_class)
        with keeping_random_state():  # the weights that it draws are replaced
            policy = kind.policy_class(Blueprint(config, record.observation_space, record.action_space, network))
        try:
            policy.load_state_dict(policy_of(self._checkpoint) if self._checkpoint else policy_weights(self.folder))
            if self._checkpoint and is_users(name):
                load_by_module(attributes_by_module(policy, "policy"), self._checkpoint["learner"]["attributes"])
        except RuntimeError as error:
            raise InvalidError(f"The weights in {self.folder} do not fit the run's networks: {error}") from None
        return policy.eval()

    def _with_trusted_wrappers(self) -> Config:
        entries = [name_and_arguments(entry) for entry in self.record.config.wrappers]
        names = [_trusted(name, self._named["wrapper"]) for name, _ in entries]
        if None in names:
            self._refuse("algorithm", "wrapper")
        wrappers = [{name: arguments} for name, (_, arguments) in zip(names, entries, strict=True)]
        return self.record.config.model_copy(update={"wrappers": wrappers})

    def wrap(self, env: Env) -> Env:
        wrapped = Wrapped(env, [Wrapper.of(entry) for entry in self._with_trusted_wrappers().wrappers])
        wrapped.freeze(self.wrapper_state)
        return wrapped

    def env_maker(self, env: str | EnvFactory | None) -> EnvMaker:
        record = self.record
        if env is None and self._untrusted("env"):
            self._refuse("env", "algorithm", "wrapper")
        is_known = env is not None or (record.config.env is not None and "env" not in record.code)
        make_env = EnvMaker.of(self._with_trusted_wrappers(), env) if is_known else None
        if make_env is None:
            flags = " ".join(["--env MODULE:ID", *self._naming("algorithm", "wrapper")[0]])
            raise InvalidError(
                "This run's configuration does not say how to make its environment. "
                f"Give it as `env`. If you trust the run's code, the command line takes {flags}."
            )
        trained_for = record.observation_space, record.action_space
        for name, then, now in zip(("observations", "actions"), trained_for, make_env.spaces(), strict=True):
            if _layout(then) != _layout(now) or (name == "actions" and then != now):
                raise InvalidError(f"env has {name} of {now}, but the policy was trained for {then}.")
        return dataclasses.replace(make_env, frozen=self.wrapper_state)


def _class_in(name: str) -> str:
    return name.rpartition(":")[2]


def _trusted(own: str, named: list[str]) -> str | None:
    """Where to take a run's class from, if that runs no code unasked. The user may name it in another module."""
    if not is_users(own) or own in named:
        return own
    moved = [name for name in named if is_users(name) and _class_in(name) == _class_in(own)]
    return moved[0] if moved else own if is_imported(own) else None


def _layout(space: Space) -> list[str]:
    """What a network depends on. The bounds of a Box of observations may differ."""
    return sorted(str(leaf.shape if isinstance(leaf, Box) else leaf) for leaf in leaf_spaces(space))
