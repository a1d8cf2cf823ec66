"""Putting one run together from its configuration and its folder, running it, and taking it apart again."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from replaystore.store import Store
from replaystore.store.errors import InvalidError, ReplayStoreError
from replaystore.store.paths import OWN_STEPS, is_run
from replaystore.store.spaces import same_space
from replaystore.trainers.algorithms.catalogue import LEARNERS
from replaystore.trainers.algorithms.learner import Hooks, Learner
from replaystore.trainers.algorithms.optimizer import resolve
from replaystore.trainers.algorithms.ppo import PPO
from replaystore.trainers.collection.collector import Collector
from replaystore.trainers.collection.environments import EnvFactory, EnvMaker
from replaystore.trainers.collection.evaluation import Evaluator
from replaystore.trainers.collection.runner import RunnerJob
from replaystore.trainers.collection.workers import Workers, start_workers
from replaystore.trainers.config.mistakes import cautions
from replaystore.trainers.config.options import Config, OffPolicyConfig, PPOConfig
from replaystore.trainers.networks.devices import keep_freed_memory, place
from replaystore.trainers.networks.encoders import Blueprint, NetworkFactory
from replaystore.trainers.run.checkpoints import Checkpoints, restore_policy
from replaystore.trainers.run.context import Run
from replaystore.trainers.run.folder import LOG, Record, claim
from replaystore.trainers.run.fresh import FreshSteps
from replaystore.trainers.run.ledger import Ledger
from replaystore.trainers.run.loop import Callback, Feed, Loop, seed_everything
from replaystore.trainers.run.metrics import Metrics, reason_to_finish
from replaystore.trainers.run.replay import Derived, Replay
from replaystore.trainers.run.result import Result
from replaystore.trainers.run.sources import open_inputs, open_own_store
from replaystore.trainers.run.stopping import StopSignals
from replaystore.trainers.run.warm_start import warm_start

log = logging.getLogger(__name__)

Loss = Callable[[Mapping[str, Any], Run], Tensor]


@dataclass(frozen=True)
class UserCode:
    env: EnvFactory | None = None
    network: NetworkFactory | None = None
    derived: Derived = field(default_factory=dict)
    loss: Loss | None = None
    callbacks: Sequence[Callback] = ()
    monitor: Callback | None = None

    @property
    def given(self) -> list[str]:
        return [name for name in ("env", "network", "loss", "derived") if getattr(self, name) not in (None, {})]

    def for_a_trial(self) -> "UserCode":
        """A loss with weights must not bring them from one trial to the next."""
        return replace(self, loss=copy.deepcopy(self.loss)) if isinstance(self.loss, nn.Module) else self


def check(config: Config, code: UserCode) -> None:
    """What can be refused without opening anything."""
    resolve(config.optimizer)
    if config.input_config:
        from replaystore.store.offline.options import options_by_source

        options_by_source(config.input_config, config.input)
    if code.derived and isinstance(config, PPOConfig) and config.batch_mode != "complete_episodes":
        raise InvalidError(
            "derived columns are computed from whole episodes, and ppo must learn from its steps at once. "
            "Set batch_mode: complete_episodes."
        )
    if config.env is None and code.env is None and (config.collects or config.evaluation_interval):
        purpose = "to collect from" if config.collects else "to evaluate in"
        raise InvalidError(f"The configuration needs `env`, a Gymnasium id such as CartPole-v1, {purpose}.")


def train_one(config: Config, code: UserCode) -> Result:
    folder = Path(config.run_dir)
    make_env = EnvMaker.of(config, code.env)
    env_spaces = make_env.spaces() if make_env else None
    with StopSignals() as signals, closing(claim(folder)), _logging_to(folder / LOG), ExitStack() as stack:
        record = Record.load(folder) if is_run(folder) else None
        if record:
            record.refuse_changes(config, code.given)
        checkpoint = Checkpoints(folder).newest(set_aside=True)
        if checkpoint and checkpoint["finished"]:
            steps, latest = checkpoint["steps"], checkpoint["metrics"]["latest"]
            if reason := reason_to_finish(config, steps, latest):
                restore_policy(folder, checkpoint)
                log.info(f"The run in {folder} has already finished: {reason}. Raise that to go on.")
                return Result(folder, "already finished", reason, steps, latest)

        for change in record.changes(config, code.given) if record else ():
            log.info(f"Since the last start, {change}.")
        for caution in cautions(config):
            log.warning(caution)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.num_cpus_for_main_process)
        keep_freed_memory()
        loop = _Assembly(config, code, record, make_env, signals, stack).loop(env_spaces, is_new=checkpoint is None)
        loop.resume(checkpoint)
        del checkpoint
        if isinstance(code.loss, nn.Module):
            loop.run.keep("loss", code.loss)
        signals.listen()
        reason = loop.train()
        if reason and not loop.run.updates:
            log.warning("The run has made no update, so its policy is untrained. Raise steps.")
        if reason:
            log.info(f"The run in {folder} has finished, as {reason}.")
        else:
            log.info(f"Stopped at step {loop.run.steps:,}, with a checkpoint. Run the same again to go on.")
        return Result(folder, "finished" if reason else "stopped", reason or "", loop.run.steps, loop.metrics.latest)


@dataclass
class _Assembly:
    config: Config
    code: UserCode
    record: Record | None
    make_env: EnvMaker | None
    signals: StopSignals
    stack: ExitStack

    def loop(self, env_spaces: Any, is_new: bool) -> Loop:
        """Whatever can be refused is tried before the run's record is written, so a mistake leaves nothing to undo."""
        config, code, stack = self.config, self.code, self.stack
        device, runner_gpus = place(config)
        start = self._executor()
        metrics = stack.enter_context(closing(Metrics(config)))
        stores = open_inputs(config, env_spaces, stack)
        blueprint = self._blueprint(env_spaces, stores)

        seed_everything(config.seed)
        hooks = Hooks(check_stop=self.signals.check)
        if isinstance(code.loss, nn.Module):
            hooks.extra_parameters = list(code.loss.to(device).parameters())
        learner = LEARNERS[config.algorithm](blueprint, device, hooks)
        if config.initial_policy and is_new:
            warm_start(learner, config)

        run_id, store = self.record.id if self.record else Record.new_id(), None
        if config.collects:
            store = stack.enter_context(open_own_store(blueprint, learner.policy.state_size, self.record))
            stores[OWN_STEPS] = store
        run = Run(config, learner.policy, store, metrics)
        if code.loss:
            hooks.extra_loss = functools.partial(_extra_loss, code.loss, run)
        feed = stack.enter_context(closing(self._feed(learner, stores, run_id)))
        collector = None if store is None else self._collector(learner, store, run_id, start, runner_gpus)
        evaluator = None
        if self.make_env and config.evaluation_interval:
            evaluator = Evaluator(blueprint, self.make_env, learner.policy, self.signals.received, start)
            stack.callback(evaluator.close)

        shared = config.replay_buffer_config.path
        where, uuid = (str(store.path) if shared else "store", store.uuid) if store else (None, None)
        spaces = blueprint.observation_space, blueprint.action_space
        Record(run_id, config, *spaces, where, uuid, code.given).save(Path(config.run_dir))
        log.info(f"Training {config.algorithm} on {device}, as run {run_id}.")
        ledger = Ledger(store, run_id) if store else None
        return Loop(
            run, learner, feed, collector, ledger, evaluator, metrics, self.signals, code.callbacks, code.monitor
        )

    def _executor(self) -> Callable[..., Workers]:
        if self.config.executor == "local":
            return start_workers
        from replaystore.trainers.distributed.executor import RayExecutor

        return self.stack.enter_context(RayExecutor(self.config)).start_workers

    def _blueprint(self, env_spaces: Any, stores: dict[str, Store]) -> Blueprint:
        spaces = env_spaces or next((store.observation_space, store.action_space) for store in stores.values())
        if self.record:
            before = self.record.observation_space, self.record.action_space
            for name, then, now in zip(("observation", "action"), before, spaces, strict=True):
                if not same_space(then, now):
                    raise InvalidError(
                        f"The run in {self.config.run_dir} cannot be resumed: its {name} space was {then} and is now "
                        f"{now}. Change env or input back, or start a new run with another run_dir."
                    )
            spaces = before  # the order of a Dict's keys is part of the networks
        return Blueprint(self.config, spaces[0], spaces[1], self.code.network)

    def _feed(self, learner: Learner, stores: dict[str, Store], run_id: str) -> Feed:
        if isinstance(learner, PPO):
            return FreshSteps(learner.config, stores[OWN_STEPS], run_id, self.code.derived, learner.policy)
        assert isinstance(self.config, OffPolicyConfig)
        return Replay(self.config, stores, run_id, self.code.derived)

    def _collector(
        self, learner: Learner, store: Store, run_id: str, start: Callable[..., Workers], gpus: float
    ) -> Collector:
        config, counter = self.config, f"run-{run_id}"
        assert self.make_env is not None
        complete = config.batch_mode == "complete_episodes"
        on_policy = isinstance(config, PPOConfig)
        jobs = [
            RunnerJob(
                store,
                self.make_env,
                config.num_envs_per_env_runner,
                seed=(config.seed, runner),
                tags={"run": Path(config.run_dir).resolve().name, "run_id": run_id, "runner": runner},
                counter=counter,
                frame_stack=config.frame_stack,
                complete_episodes=complete,
                fragment_length=config.fragment_length if on_policy and not complete else None,
            )
            for runner in range(max(1, config.num_env_runners))
        ]
        apart = config.num_env_runners > 0
        workers = start(jobs, learner.policy, self.signals.received, name="env runner", apart=apart, gpus=gpus)
        self.stack.callback(workers.close)
        one_by_one = isinstance(config, PPOConfig) and config.fewest_episodes
        turn = config.train_batch_size if one_by_one else config.fragment_length
        return Collector(workers, (len(jobs), config.num_envs_per_env_runner), turn, lambda: store.counter(counter))


def _extra_loss(loss: Loss, run: Run, batch: Mapping[str, Any]) -> Tensor:
    term = loss(batch, run)
    if not isinstance(term, Tensor) or term.numel() != 1:
        shown = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
        raise InvalidError(f"loss must return a tensor with one number, such as a mean over the batch, not {shown}.")
    return term.reshape(())


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """The file gets every message. Without other handlers, warnings still reach stderr."""
    everything, trainers = logging.getLogger("replaystore"), logging.getLogger("replaystore.trainers")
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    handlers: list[logging.Handler] = [file]
    if not everything.hasHandlers() and logging.lastResort:
        handlers.append(logging.lastResort)
    level = trainers.level
    trainers.setLevel(logging.INFO)
    for handler in handlers:
        everything.addHandler(handler)
    try:
        yield
    except Exception as error:
        details = None if isinstance(error, ReplayStoreError) else (type(error), error, error.__traceback__)
        file.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "%s", (error,), details))
        raise
    finally:
        for handler in handlers:
            everything.removeHandler(handler)
        trainers.setLevel(level)
        file.close()
