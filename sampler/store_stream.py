"""How a batch is drawn from one store: catch up with it, select anchors, plan their windows, and fetch the rows."""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from replaystore.sampler import randomness
from replaystore.sampler.batch import Batch, narrow, new_batch
from replaystore.sampler.eligibility.derivations import Derivations
from replaystore.sampler.eligibility.episode_filter import NO_VERDICTS, EpisodeFilter
from replaystore.sampler.eligibility.rule import RULE, keep_anchors
from replaystore.sampler.gather.fetch import fetch, fetch_plain, hint
from replaystore.sampler.gather.relabelling import Relabeller
from replaystore.sampler.gather.step_column import NamedColumn
from replaystore.sampler.gather.tags import TagReader
from replaystore.sampler.selections import Balanced, Selection, rest_of, selector_for
from replaystore.sampler.selections.epochs import one_pass
from replaystore.sampler.selections.population import Population
from replaystore.sampler.source import Mark
from replaystore.sampler.sweeps import Positions, SweepWindows
from replaystore.sampler.window_source import WindowStream, check_kind
from replaystore.sampler.windows import Window
from replaystore.sampler.windows.plan import Drawn
from replaystore.store import EpisodeInfo, Store
from replaystore.store.episodes import check_fit
from replaystore.store.errors import DamagedError, EmptyError, InvalidError, ReadOnlyError, StateError
from replaystore.store.format.beside import Mapped
from replaystore.store.format.layout import ARRAY, ROW
from replaystore.store.kernels.links import rows_of_ids
from replaystore.store.reading.added_values import map_all
from replaystore.store.reading.held_episodes import HeldEpisodes
from replaystore.store.reading.view import View
from replaystore.store.store import log_of, reader_of
from replaystore.store.values import whole_number

_FEW_WINDOWS = 2048  # more are quicker by a plan, whose fewer and larger arrays the allocator keeps for reuse


class StoreStream(WindowStream):
    origin: Store
    _checked_size = 1  # the latest batch's, which needs no second check

    def __init__(self, store: Store, selection: Selection, window: Window, seed: int | None, **options: Any) -> None:
        check_kind(store, Store, "store")
        super().__init__(store, selection, window, seed, **options)
        if self.prioritized and self.prioritized.name is not None and store.readonly:
            raise ReadOnlyError(f"{store.path} is open read-only, so it can't keep priorities; leave their name out")
        log, where, derived, relabel = log_of(store), options["where"], options["derived"], options["relabel"]
        check_fit(where, [store.uuid], reader_of(store).iter_episodes())
        self.stores, self.uuid, self._log, self._closed = [store], store.uuid, log, False
        self._derivations = Derivations(log, derived, options["reward"])
        self._added = log.added()
        self.planner = self._planner(log.schema, self._added)
        self._relabeller = relabel and Relabeller(relabel, self.planner)
        self._gathers_at_random = relabel is not None or self.planner.is_random
        shape = self.planner.shape
        whole = shape.length is None
        filtered = where is not None or whole or bool(derived)
        episode_filter = EpisodeFilter(where, whole, self._derivations, log.frozen is not None) if filtered else None
        self.population = Population(log, shape.stride, shape.history, self.planner.bootstraps, episode_filter)
        if shape.full_only:
            self.population.leave_out_padded(shape.burn_in, shape.length or 1)
        self._step_column = None
        if (where_step := options["where_step"]) is not None:
            self._step_column = NamedColumn(where_step, log, self._derivations)
            self.population.keep_only(self._step_column)
        self._tags = TagReader(self.options["tags"]) if self.options["tags"] else None
        self.population.tiling = self.planner.tiling()
        self._selector = selector_for(self.selection, self.population)
        is_cut = not shape.full_only and where_step is None
        self._positions = Positions(self.population, episode_filter, (shape.length or 0) if is_cut else 0)
        log.dependents.add(self)

    def _catch_up(self, *, recheck: bool = False) -> View:
        if self._closed:
            raise StateError("this sampler is closed, or its store is; make a new one")
        view = self.population.catch_up(recheck=recheck)
        if (added := self._log.added()) is not self._added:
            self._added, self.planner = added, self._planner(self._log.schema, added)
        while added and not map_all(added.values(), view, self._log.shown.state):
            view = self.population.catch_up()
        if self._relabeller:
            self._relabeller.follow(view)
        return view

    def can_draw(self, *, recheck: bool = False) -> bool:
        with self.lock:
            self._catch_up(recheck=recheck)
            return self._log.read(lambda _: self._selector.has_any(self._catch_up()))

    def why_empty(self) -> str:
        if not len(self.origin):
            return f"{self.origin.path} is empty; write to it first, or call wait()"
        limits = [f"fits {self.window}"]
        if (newest := self.population.newest) is not None:
            limits += [f"starts in the last {newest:,} steps that were added, of which deleted ones count too"]
        limits += ["passes `where`"] * (self.options["where"] is not None)
        if (name := self.options["where_step"]) is not None:
            limits += [f"is at a step where {name!r} is true"]
        if isinstance(balanced := rest_of(self.selection), Balanced):
            limits += [f"has {balanced.by}" + " with a value that has a weight" * bool(balanced.weights)]
        limits += ["is in an ended episode that has its derived columns"] * bool(self.options["derived"])
        limits += ["has a priority above 0"] * (self.prioritized is not None and not self.prioritized.eps)
        held = f"{len(self.origin):,} transitions of {self.origin.path}"
        return f"nothing in the {held} {' and '.join(limits)}; write more, or ask for less"

    def draw(self, batch_size: int) -> Callable[[], Batch]:
        if (count := batch_size) is not self._checked_size:
            self.planner.check_size(count := whole_number(batch_size, "batch_size"))
            self._checked_size = count
        with self.lock:
            if self.lookahead is not None:
                self.take_back()
            if (view := self._catch_up()).chunks.is_mapped:
                return self._draw(view, count)
            place = self.mark()
            try:
                gather = self._draw(view, count)
            except DamagedError:
                gather = self._log.read(lambda _: self._draw_from(place, count))
        return functools.partial(self._gather_or_draw_again, gather, place, count)

    def _draw(self, view: View, count: int) -> Callable[[], Batch]:
        blocks = self.population.readahead.before(view)
        if (drawn := self._selector.draw(view, self.rng, count)) is None:
            view = self._catch_up(recheck=True)
            if (drawn := self._selector.draw(view, self.rng, count)) is None:
                raise EmptyError(self.why_empty())
        derived = self._derivations.mapped(view) if self._derivations.names else {}
        if not self._gathers_at_random:
            return functools.partial(self._gather, view, derived, drawn, 0, blocks)
        verdicts = self.population.selected_verdicts() if self.planner.is_random else NO_VERDICTS
        return functools.partial(self._gather, view, derived, drawn, self.goal_seed(self.rng), blocks, verdicts)

    def _verdicts(self) -> np.ndarray:
        """The filter's, as they are now, for a gather that draws from other episodes without the lock."""
        return self.population.verdicts.copy() if self.planner.is_random else NO_VERDICTS

    def _draw_from(self, place: Mark, count: int) -> Callable[[], Batch]:
        self.rewind(place)
        return self._draw(self._catch_up(), count)

    def _gather_or_draw_again(self, gather: Callable[[], Batch], place: Mark, count: int) -> Batch:
        """What was drawn may be evicted before its chunks are mapped. Later draws keep their places."""
        try:
            return gather()
        except DamagedError:
            with self.lock:
                now = self.mark()
                try:
                    return self._log.read(lambda _: self._draw_from(place, count)())
                finally:
                    self.rewind(now)

    def goal_seed(self, rng: randomness.Generator) -> int:
        return randomness.new_key(rng) if self._gathers_at_random else 0

    def _gather(
        self,
        view: View,
        derived: dict[str, Mapped],
        drawn: Drawn,
        seed: int,
        blocks: int | None,
        verdicts: np.ndarray = NO_VERDICTS,
    ) -> Batch:
        """`seed` is for goals and for what else a window draws, and `blocks` is what `Readahead.before` said."""
        if self.planner.is_random:
            drawn = self.planner.choose(view, verdicts, np.array([seed], np.uint64), drawn[0]), drawn[1]
        planner = self.planner
        if planner.plain_reads and len(drawn[0]) <= _FEW_WINDOWS and not self.population.readahead.is_cold:
            batch = new_batch(view.state.added, 0, (self.uuid,))
            fetch_plain(view, planner, drawn, batch)  # type: ignore[arg-type]
        else:
            batch = self._plan_and_fetch(view, derived, drawn)
        if derived and (names := self._derivations.maybe_rewritten(view)):
            batch = self._derivations.in_turn(names, lambda: self._plan_and_fetch(view, derived, drawn))
        tags = self._tags and self._tags.read(view, self.planner.episodes_of(batch["episode_id"]))
        if self.options["keys"] is not None:
            narrow(batch, self.planner.keys)
        if self._relabeller:
            self._relabeller.relabel(view, randomness.generator(seed), drawn[0], batch)
        if tags:
            batch["tags"] = tags
        if blocks is not None:
            self.population.readahead.after(view, blocks)
        return batch

    def _plan_and_fetch(self, view: View, derived: dict[str, Mapped], drawn: Drawn) -> Batch:
        readahead = self.population.readahead
        reads, arrays = self.planner.plan(view, derived, drawn, readahead)
        if readahead.is_cold:
            hint(view, reads, readahead)
        batch = new_batch(view.state.added, self.planner.shape.burn_in, (self.uuid,))
        fetch(view, derived, reads, batch).update(arrays)
        return batch

    def mark(self) -> Mark:
        return int(self.rng[0]), *self._selector.mark()

    def rewind(self, mark: Mark) -> None:
        self.rng[0] = mark[0]
        self._selector.rewind(mark[1:])

    def update(self, ids: np.ndarray, errors: np.ndarray) -> None:
        with self.lock:
            if not self.is_prioritized:
                return
            if (view := self._catch_up()).chunks.is_mapped:
                self._selector.update(view, ids, errors)
            else:
                self._log.read(lambda _: self._selector.update(self._catch_up(), ids.copy(), errors.copy()))

    def open_sweep(self, since: int, shuffles: bool) -> tuple[SweepWindows, Callable[[np.ndarray, int], Batch], Any]:
        """The windows of a sweep, what gathers some of them given a seed for goals, and its generator."""
        if since and self._step_column and self._step_column.added():
            raise InvalidError("since can't follow where_step on an added column, which changes for old steps too")
        with self.lock:
            self._catch_up()
            self._log.shown.read(lambda view: view.chunks.map_all())  # a sweep goes on through evictions
            view, rng = self._catch_up(recheck=True), None
            windows, derived = self._positions.since(view, since), self._derivations.mapped(view)
            verdicts = self._verdicts()
            if shuffles or self._gathers_at_random:
                self.take_back()
                rng = randomness.generator(randomness.new_key(self.rng))

        def gather(anchors: np.ndarray, goal_seed: int) -> Batch:
            batch = self._gather(view, derived, (anchors, None), goal_seed, None, verdicts)
            batch.position = windows.position
            return batch

        return windows, gather, rng

    def _every_window(self, describe: Callable[[View, np.ndarray], np.ndarray]) -> tuple[View, np.ndarray]:
        """A number for each window that a sweep would give now."""
        view = self._catch_up(recheck=True)
        parts = one_pass(view, self._rule_for_all(), self.population.verdicts, 1 << 16, None)
        return view, np.concatenate([np.zeros(0, np.int64), *(describe(view, anchors) for anchors in parts)])

    def _rule_for_all(self) -> np.ndarray:
        if (rule := self.population.rule)[RULE.FLOOR]:  # which is the selection's
            rule = rule.copy()
            rule[RULE.FLOOR] = 0
        return rule

    def window_ids(self) -> np.ndarray:
        """Of each window's anchor, oldest first."""
        with self.lock:
            return self._log.read(lambda _: self._every_window(View.ids_at)[1])

    def episodes(self) -> list[EpisodeInfo]:
        """Those that have a window."""

        def read(_: View) -> list[EpisodeInfo]:
            view, ids = self._every_window(lambda v, rows: np.unique(v.chunks.take(ARRAY.INDEX, rows)[:, ROW.EPISODE]))
            return HeldEpisodes(view, np.unique(ids)).infos(frozen=True)

        with self.lock:
            return self._log.read(read)

    def gather_windows(self, ids: np.ndarray, rng: randomness.Generator) -> Batch:
        """The windows of these ids, without those that can no longer be drawn."""

        def read(_: View) -> Batch:
            with self.lock:
                view, population = self._catch_up(), self.population
                rows, blocks = np.empty(len(ids), np.int64), population.readahead.before(view)
                rows_of_ids(view.chunks.table, view.words, np.ascontiguousarray(ids), rows)
                count = keep_anchors(view.chunks.table, view.words, self._rule_for_all(), population.verdicts, rows)
                derived, seed, verdicts = self._derivations.mapped(view), self.goal_seed(rng), self._verdicts()
            return self._gather(view, derived, (rows[:count], None), seed, blocks, verdicts)

        return self._log.read(read)

    def state(self) -> dict[str, Any]:
        with self.as_consumed():
            state = {"selection": type(self.selection).__name__, "rng": f"{self.rng[0]:x}", **self._selector.state()}
            return state | {"positions": positions} if (positions := self._positions.state()) else state

    def load(self, state: Mapping[str, Any]) -> None:
        try:
            rest = dict(state)
            kind, rng = rest.pop("selection"), np.array([int(rest.pop("rng"), 16)], np.uint64)
            if kind != type(self.selection).__name__:
                raise InvalidError(f"this is the state of a {kind} sampler, and this one is {self.selection}")
            positions = self._positions.parse(rest.pop("positions", []))
            with self.lock:
                self.take_back(for_good=True)
                self._selector.load(rest)
                self._positions.load(positions)
                self.rng, self.is_seeded = rng, True
        except InvalidError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError, zlib.error) as error:
            raise InvalidError(f"this is not what Sampler.state_dict() returned ({error!r})") from None

    def close(self) -> None:
        with self.lock:
            if not self._closed:
                self._closed = True
                self._derivations.close()
                self.population.close()
