"""The derived columns of one sampler: it has them computed for the episodes that it may draw from."""

import logging
import time
from collections.abc import Mapping

import numpy as np

from replaystore.store import layout as at
from replaystore.store.derived import DerivedColumn, Function, Mapped
from replaystore.store.episodes import Summary, with_steps
from replaystore.store.errors import InvalidError
from replaystore.store.log import Log
from replaystore.store.schema import RESERVED_NAMES
from replaystore.store.view import View

_SECONDS_BETWEEN_NOTES = 5

logger = logging.getLogger(__name__)


class Derivations:
    def __init__(self, log: Log, functions: Mapping[str, Function | None] | None, reward: str | None) -> None:
        if not isinstance(functions := functions or {}, Mapping):
            raise InvalidError(f"derived must be a dict of {{name: function of an episode}}, not {functions!r:.80}")
        for name, function in functions.items():
            if name in RESERVED_NAMES or name in log.schema.extra_spaces.spaces:
                raise InvalidError(f"batches have a key {name!r} already; give the derived column another name")
            if function is not None and not callable(function):
                raise InvalidError(f"derived[{name!r}] must be a function of an episode or None, not {function!r:.80}")
        if reward is not None and reward not in functions:
            raise InvalidError(f"reward={reward!r} must name one of the derived columns, which are {list(functions)}")
        self.names, self._log = list(functions), log
        self._columns = [DerivedColumn(log, name, function, name == reward) for name, function in functions.items()]

    def mapped(self, view: View) -> dict[str, Mapped]:
        return {column.name: column.mapped(view) for column in self._columns} if self._columns else {}

    def complete(self, summary: Summary, wanted: np.ndarray) -> np.ndarray:
        """Which of the wanted episodes have every column, once all that can be computed has been."""
        if not self._columns or not wanted.any():
            return wanted
        view, last_rows = summary.view, np.ascontiguousarray(summary.records[:, at.LAST_ROW])
        done = np.array([column.complete(view, last_rows, wanted) for column in self._columns])
        computable = np.array([[column.function is not None] for column in self._columns])
        due = computable & ~done & wanted & (summary.first_steps == 0)
        for column, whole in zip(self._columns, done & (summary.first_steps == 0), strict=True):
            if not column.is_compared and whole.any():
                last = Summary(view, summary.ids[whole][-1:])
                rows = last.rows(0)
                column.compare(view, with_steps(view, self._log.schema, last.infos(frozen=True)[0], rows), rows[1:])
        if due.any():
            infos, noted = summary.infos(frozen=True), time.monotonic()
            for place in np.flatnonzero(due.any(axis=0)).tolist():
                rows = summary.rows(place)
                for number in np.flatnonzero(due[:, place]).tolist():
                    episode = with_steps(view, self._log.schema, infos[place], rows)  # each function may change its own
                    self._columns[number].compute(view, episode, rows[1:])
                if time.monotonic() > noted + _SECONDS_BETWEEN_NOTES:
                    level, noted = logging.INFO if logger.hasHandlers() else logging.WARNING, time.monotonic()
                    logger.log(level, f"Deriving {self.names}: episode {episode.id:,} of {view.state.episode_head:,}")
        return (done | due).all(axis=0)

    def close(self) -> None:
        for column in self._columns:
            column.close()
