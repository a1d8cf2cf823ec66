"""An import from end to end: check the whole source, then write what the store does not have yet."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gymnasium import Space

from replaystore.store import counters
from replaystore.store.creation import is_vacant
from replaystore.store.errors import DamagedError, InvalidError, ReplayStoreError
from replaystore.store.files import disk_errors
from replaystore.store.offline.appending import Heading, append_episodes
from replaystore.store.offline.assembly import Assembler, Spaces
from replaystore.store.offline.casting import has_bounds
from replaystore.store.offline.environment import Environment, environment_of
from replaystore.store.offline.formats import streams_of
from replaystore.store.offline.inference import extra_column, infer_extras, infer_space
from replaystore.store.offline.joining import Joined, Joiner
from replaystore.store.offline.limits import MiB
from replaystore.store.offline.options import ImportOptions, parse_options
from replaystore.store.offline.overlap import Overlap
from replaystore.store.offline.protocol import DONE, GOES_ON, TERMINATED, TRUNCATED, Damage, Steps, name_of
from replaystore.store.offline.readers.store import state_of, step_bytes
from replaystore.store.offline.scratch import clear, scratch_folder
from replaystore.store.offline.sources import Source, store_of
from replaystore.store.offline.space_json import space_leaves
from replaystore.store.offline.staging import Stage
from replaystore.store.offline.summary import Findings, ImportSummary, listed
from replaystore.store.offline.survey import Survey, of_policy, survey_stream
from replaystore.store.store import Store
from replaystore.store.values import encode_labels, plain_tags

Progress = Callable[[float, float | None, str], None]
"""Called with the work done, all the work, and what is being done."""

DIGEST_TAG = "origin_digest"
_ENDINGS = {GOES_ON: "interrupted", TERMINATED: "terminated", TRUNCATED: "truncated", DONE: "terminated"}
_READING_SHARE = 70  # of a progress bar of 100
_COMMIT_BYTES = 2 * MiB
_COMMIT_EPISODES = 500


def import_source(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str] | Store,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> ImportSummary:
    """Add the episodes of an offline file, folder, glob, archive or local Minari id to a store, creating it if need be.

    `options` are the fields of `ImportOptions`. The source is checked whole before anything is written, so a refusal
    leaves the store as it was. A second call adds only what the first did not, be it killed or finished.
    It waits while another import writes to the same store.
    """
    parsed = parse_options(options)
    environment = environment_of(parsed, observation_space, action_space)
    path = store.path if isinstance(store, Store) else Path(store).expanduser().resolve()
    path = store_of(path) or path
    if os.fspath(source) and store_of(Path(source).expanduser().resolve()) == path:
        raise InvalidError(f"{path} is both the source and the target. Import into another store.")
    with disk_errors(path):
        found = Source(source, parsed, exclude=path)
        return run_import(found, store if isinstance(store, Store) else path, parsed, environment, progress)


def run_import(
    source: Source, store: Path | Store, options: ImportOptions, environment: Environment, progress: Progress | None
) -> ImportSummary:
    report = progress or (lambda done, total, note: None)
    path = Path(store.path if isinstance(store, Store) else store)
    with scratch_folder(path, lambda: report(0, 100, "waiting for another import")) as scratch:
        try:
            return _Import(source, options, environment, scratch, report).run(store)
        except ReplayStoreError as error:
            if not isinstance(error, OSError):
                error.args = (source.shown(str(error)),)
            raise


class _Import:
    def __init__(
        self, source: Source, options: ImportOptions, environment: Environment, scratch: Path, progress: Progress
    ) -> None:
        self._source = source
        self._options = options
        self._environment = environment
        self._scratch = scratch
        self._progress = progress
        self._damage: list[str] = []
        self._plain_labels = "", b""

        progress(0, 100, "opening")
        shutil.rmtree(scratch / "unpacked", ignore_errors=True)
        source.unpack(scratch / "unpacked")
        self._digest = _digest([self._content_digest(), options.policy])
        settings = [environment.step_limit, options.actions_normalized, sorted(options.mapping.items())]
        self._counter = f"import-{_digest([self._digest, settings])}"

    def run(self, target: Path | Store) -> ImportSummary:
        # Records name their file, so a log is of use only for the same content in the same place.
        log = _digest([self._counter, self._options.skip_damaged, [str(found.path) for found in self._source.inputs]])
        clear(self._scratch, keep=(log, "unpacked"))
        with contextlib.ExitStack() as stack:
            store = target if isinstance(target, Store) else None
            if isinstance(target, Path) and not is_vacant(target):
                store = stack.enter_context(Store(target))
            stage = stack.enter_context(contextlib.closing(Stage(self._scratch / log)))
            every_survey = self._read(stage)
            surveys = {number: survey for number, survey in enumerate(every_survey) if survey.rows}
            if not surveys:
                raise self._nothing_found(every_survey)
            spaces = self._spaces(store, list(surveys.values()))
            findings = Findings(self._warnings())
            assemblers = {number: self._plan(survey, spaces, findings) for number, survey in surveys.items()}
            for number, assembler in assemblers.items():
                records = stage.second_pass(number, surveys[number].stream)
                blocks = (of_policy(record, self._options.policy) for record in records if isinstance(record, Steps))
                assembler.check(filter(len, blocks))
            if store is None:
                assert isinstance(target, Path)
                store = stack.enter_context(Store(target, spaces.observation, spaces.action, extras=spaces.extras))
            return self._write(store, spaces, stage, surveys, assemblers, findings)

    def _content_digest(self) -> str:
        digest = hashlib.sha256()
        for found in self._source.inputs:
            if found.kind == "store":
                digest.update(state_of(found.path).encode())
                continue
            for path in found.files():
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _read(self, stage: Stage) -> list[Survey]:
        total = sum(path.stat().st_size for found in self._source.inputs for path in found.files()) or 1
        done = 0.0

        def advance(size: float) -> None:
            nonlocal done
            done += size
            self._progress(_READING_SHARE * min(done / total, 1), 100, "reading")

        surveys = []
        for found in self._source.damage:
            self._meet(found)
        for stream in streams_of(self._source.inputs, self._options):
            if isinstance(stream, Damage):
                self._meet(stream)
            else:
                surveys.append(survey_stream(stream, stage.first_pass(stream, advance), self._options))
                self._damage += surveys[-1].damage
        return surveys

    def _meet(self, found: Damage) -> None:
        found.check(self._options)
        self._damage.append(found.message)

    def _nothing_found(self, surveys: list[Survey]) -> ReplayStoreError:
        name = self._source.name
        if self._damage:
            return DamagedError(f"No part of {name} is sound. {self._damage[0]}.")
        if self._options.policy is not None and surveys:
            policies = sorted({policy for survey in surveys for policy in survey.policies}) or ["default_policy"]
            return InvalidError(f"{name} has no policy {self._options.policy!r}. It has {listed(policies)}.")
        others = f" These are in no format that can be imported: {listed(self._source.passed_over)}."
        return InvalidError(f"{name} holds no steps.{others if self._source.passed_over else ''}")

    def _warnings(self) -> list[str]:
        names = self._source.passed_over
        return [f"Passed over, as no offline data: {listed(names)}."] if names else []

    def _spaces(self, store: Store | None, surveys: list[Survey]) -> Spaces:
        if store is not None:
            return Spaces(store.observation_space, store.action_space, dict(store.extra_spaces))
        chosen = []
        for role, name in (("obs", "observation_space"), ("action", "action_space")):
            stated = [getattr(survey.stream, name) for survey in surveys if role not in self._options.mapping]
            space = _first([getattr(self._environment, name), *stated])
            chosen.append(infer_space(role, surveys) if space is None else space)
        return Spaces(chosen[0], chosen[1], infer_extras(surveys))

    def _plan(self, survey: Survey, spaces: Spaces, findings: Findings) -> Assembler:
        option = self._options.actions_normalized
        normalized = survey.stream.actions_normalized if option is None else option
        candidates = [survey.stream.action_space, self._environment.action_space, spaces.action]
        bounds = next((space for space in candidates if space is not None and has_bounds(space)), spaces.action)
        assembler = Assembler(survey, spaces, bounds if normalized else None, self._scratch)
        leaves = [extra_column(name, path) for name, space in spaces.extras.items() for path, _ in space_leaves(space)]
        findings.add_stream(survey, assembler, [name_of(leaf) for leaf in leaves], self._environment.step_limit)
        findings.add_actions(survey, bounds, normalized, settled=option is not None)
        return assembler

    def _write(
        self,
        store: Store,
        spaces: Spaces,
        stage: Stage,
        surveys: dict[int, Survey],
        assemblers: dict[int, Assembler],
        findings: Findings,
    ) -> ImportSummary:
        committed = store.counter(self._counter)
        # If the store had some of the steps already, the counter stays short of the source. This name marks it whole.
        whole = f"{self._counter}-whole"
        is_whole = whole in counters.names(store._log.control)
        overlap = None if is_whole else self._overlap(store, surveys.values(), committed)
        total, seen, due, repeats, dropped, shown = sum(survey.rows for survey in surveys.values()), 0, 0, 0, 0, 0
        for number, survey in surveys.items():
            joiner = Joiner(survey, self._environment.step_limit, self._options.policy)
            committer = _Committer(store, assemblers[number], self._counter)
            for episode in joiner.episodes(stage.second_pass(number, survey.stream)):
                ending = episode.facts.get("ending", _ENDINGS[episode.end])
                findings.add_episode(episode, ending)
                held = overlap.steps_held(episode, assemblers[number]) if overlap else episode.length
                due += episode.length - held
                if due > committed and held < episode.length:
                    rest = episode.after(held) if held else episode
                    committer.add(rest, ending, self._labels(rest, survey, number))
                seen += episode.length
                if seen - shown > total / 200:
                    shown = seen
                    self._progress(_READING_SHARE + (100 - _READING_SHARE) * seen / total, 100, "writing")
            committer.flush()
            repeats, dropped = repeats + joiner.repeats, dropped + joiner.damaged_episodes
        store.sync()
        if due < seen and not is_whole:
            store._appender().counter_slot(whole)
        self._progress(100, 100, "writing")
        summary = findings.summary()
        summary.added, summary.repeats, summary.damaged_episodes = max(due - committed, 0), repeats, dropped
        summary.damaged, summary.extras = [self._source.shown(text) for text in self._damage], list(spaces.extras)
        return summary

    def _overlap(self, store: Store, surveys: Iterable[Survey], committed: int) -> Overlap:
        origins = {self._source.shown(file) for survey in surveys for file in survey.files}
        earlier = []
        for episode in store._iter_episodes():
            digest = episode.tags.get(DIGEST_TAG)
            if digest == self._digest and not committed:
                raise InvalidError(
                    f"{store.path} already holds {self._source.name}, imported with another step limit, column mapping "
                    "or action scaling. Repeat those options, or import into a new store."
                )
            if digest not in (None, self._digest) and str(episode.tags.get("origin")) in origins:
                earlier.append(episode.id)
        return Overlap(store, earlier, lambda: self._progress(_READING_SHARE, 100, "comparing"))

    def _labels(self, episode: Joined, survey: Survey, stream_number: int) -> bytes:
        (name, agent, policy), file = episode.label, episode.pieces[0].file
        is_plain = episode.label == (None, None, None)  # as in D4RL, where a file's episodes have the same labels
        if is_plain and self._plain_labels[0] == file:
            return self._plain_labels[1]
        tags: dict[str, Any] = {}
        if agent is not None:
            tags["agent"] = int(agent) if agent.isascii() and agent.isdigit() and len(agent) < 16 else agent
        if policy is not None:
            tags["policy"] = policy
        if name is not None:
            tags["origin_episode"] = name
        tags |= plain_tags(episode.facts.get("tags"))
        tags |= {"origin": self._source.shown(file), DIGEST_TAG: self._digest}
        group = episode.facts.get("group")
        if group is None and name is not None and (len(survey.agents) > 1 or len(survey.policies) > 1):
            group = f"{self._digest[:8]}-{stream_number}-{name}"  # ids recur between runs
        labels = encode_labels(tags, episode.facts.get("seed"), group)
        if is_plain:
            self._plain_labels = file, labels
        return labels


class _Committer:
    """Gathers one stream's episodes until they are worth a commit."""

    def __init__(self, store: Store, assembler: Assembler, counter: str) -> None:
        self._store, self._assembler, self._counter = store, assembler, counter
        # A store with max_bytes may have no room for more than an episode at a time.
        self._most_steps = 0 if store.max_bytes else _COMMIT_BYTES // (step_bytes(store) + 100)
        self._episodes: list[Joined] = []
        self._headings: list[Heading] = []
        self._steps = 0

    def add(self, episode: Joined, ending: str, labels: bytes) -> None:
        self._episodes.append(episode)
        self._headings.append(Heading(episode.length, ending, episode.has_final_observation, labels))
        self._steps += episode.length
        if self._steps >= self._most_steps or len(self._episodes) >= _COMMIT_EPISODES:
            self.flush()

    def flush(self) -> None:
        if self._episodes:
            arrays = self._assembler.arrays(self._episodes)
            append_episodes(self._store, self._headings, arrays, self._counter)
        self._episodes, self._headings, self._steps = [], [], 0


def _first(spaces: Iterable[Space | None]) -> Space | None:
    return next((space for space in spaces if space is not None), None)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
