"""A sampler: a selection and a window over a store."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from replaystore.sampler import randomness
from replaystore.sampler.batch import Batch
from replaystore.sampler.eligibility.splitting import split_filters
from replaystore.sampler.hindsight import Hindsight
from replaystore.sampler.selections import Selection, Uniform
from replaystore.sampler.source import check_on_host
from replaystore.sampler.store_stream import StoreStream
from replaystore.sampler.sweeps import unless_evicted
from replaystore.sampler.waiting import wait_until
from replaystore.sampler.window_source import WindowSource, check_kind
from replaystore.sampler.windows import Transitions, Window
from replaystore.store import Episode, Store
from replaystore.store.episodes import Where
from replaystore.store.errors import BusyError, EmptyError, InvalidError
from replaystore.store.progress import Progress, with_note
from replaystore.store.store import log_of
from replaystore.store.values import whole_number

if TYPE_CHECKING:
    import torch

    from replaystore.sampler.feeding.indexed import WindowDataset


class Sampler(WindowSource):
    """Draws batches from a store, and follows it as any process writes to it. Threads may share one sampler.

    - `selection`: which windows to draw, such as `Uniform()` or `Prioritized("my-run")`.
    - `window`: their shape, such as `Transitions(n_step=3)` or `Sequences(64)`.
    - `where`: a function of an `EpisodeInfo` that says whether to draw from its episode. It is asked when the episode
      first appears, and again when it ends or its tags change.
    - `where_step`: the name of a boolean column that must be true at a window's own step.
    - `keys`: the only keys to gather, such as `["obs.joints", "action"]`.
    - `tags`: names of episodes' tags to put in `batch["tags"]`, or a dict with a default for each.
    - `derived`: `{name: function}`. Each function takes a whole `Episode` that has ended, and its result becomes a
      column of the store that batches carry. With None for a function, the sampler reads what another one computes.
    - `reward`: the name of a derived column to use as the reward.
    - `relabel`: a `Hindsight`, to give windows new goals.
    - `seed`: makes the draws repeatable.
    - `device`: a torch device. Batches are then tensors there, and not NumPy arrays.
    - `resident`: also keep a mirror of the held steps on `device`, and draw there.
    - `progress`: called as `progress(done, total, note)` whenever that mirror is built.

    Raises `InvalidError` for arguments that don't fit the store or each other, and `BusyError` if another sampler owns
    the name of its priorities.
    """

    _stream: StoreStream

    def __init__(
        self,
        store: Store,
        selection: Selection = Uniform(),  # noqa: B008
        window: Window = Transitions(),  # noqa: B008
        *,
        where: Where | None = None,
        where_step: str | None = None,
        keys: Iterable[str] | None = None,
        tags: Iterable[str] | Mapping[str, Any] | None = None,
        derived: Mapping[str, Callable[[Episode], Any] | None] | None = None,
        reward: str | None = None,
        relabel: Hindsight | None = None,
        seed: int | None = None,
        device: "str | torch.device | None" = None,
        resident: bool = False,
        progress: Progress | None = None,
    ) -> None:
        options: dict[str, Any] = {"where": where, "where_step": where_step, "keys": keys, "tags": tags}
        options |= {"derived": derived, "reward": reward, "relabel": relabel}
        check_kind(resident, bool, "resident")
        if progress is not None and not (resident and callable(progress)):
            raise InvalidError("progress is a function of (done, total, note), and only for resident=True")
        if device is not None:
            from replaystore.sampler.devices.resident import stream_on

            told = with_note(progress, "rows")
            self._stream = stream_on(device, resident, told, store, selection, window, seed, options)
        elif resident:
            raise InvalidError("resident=True needs a device, as in device='cuda'")
        else:
            self._stream = StoreStream(store, selection, window, seed, **options)

    @property
    def store(self) -> Store:
        """The store that this sampler draws from."""
        return self._stream.origin

    def sweep(self, batch_size: int, shuffle: bool = False, *, since: int = 0) -> Iterator[Batch]:
        """Iterate once over each window that the store holds at this call, in batches of up to `batch_size`.

        The order is oldest first, or random with `shuffle`. Filters apply, but the selection plays no part. `since` is
        an earlier `batch.position` or `store.num_added`, and leaves only the windows that couldn't be drawn then.
        """
        size = whole_number(batch_size, "batch_size")
        windows, gather, rng = self._stream.open_sweep(since, shuffle)
        batches = (gather(part, self._stream.goal_seed(rng)) for part in windows.parts(size, rng if shuffle else None))
        return unless_evicted((self._sent(batch) for batch in batches), windows.view, log_of(self.store))

    def all(self, *, since: int = 0) -> Batch:
        """Return all that `sweep` gives as one batch, which may have no rows."""
        windows, gather, rng = self._stream.open_sweep(since, False)
        return self._sent(gather(windows.anchors(), self._stream.goal_seed(rng)))

    def _sent(self, batch: Batch) -> Batch:
        return batch if self._stream.sender is None else self._stream.sender.send(batch)

    def dataset(self) -> "WindowDataset":
        """Return the windows that `sweep` would give now as a map-style torch dataset, for a `DataLoader`.

        `dataset[i]` is one window, and a list or a slice gives a `Batch`. New steps don't join the dataset. Reading a
        window that has since been evicted or deleted raises `StateError`, so beside a writer sample from a snapshot.
        """
        from replaystore.sampler.feeding.indexed import WindowDataset

        check_on_host(self._stream)
        return WindowDataset(self._stream, self._stream.window_ids(), int(self._stream.rng[0]))

    def split_episodes(self, fractions: Iterable[float], seed: int = 0) -> list["Sampler"]:
        """Return a sampler like this one for each of `fractions`, such as `[0.9, 0.1]`, each with its own episodes.

        The same episodes and `seed` give the same split, and episodes with one `group` stay together. An episode that
        comes later joins one part at random. A sampler with named priorities raises `InvalidError`.

        A part's `where` goes by episode ids, so it belongs to this store and its snapshots. Any other store, even a
        fork or a merged copy, refuses it.
        """
        stream = self._stream
        stream.check_can_copy()
        parts = []
        for k, where in enumerate(split_filters(self.store.uuid, stream.episodes(), self.where, fractions, seed)):
            own_seed = int(randomness.generator([int(stream.rng[0]), k])[0]) if stream.is_seeded else None
            parts.append(stream.recipe(Sampler)(where=where, seed=own_seed))
        return parts

    def wait(self, min_transitions: int = 1, timeout: float | None = None) -> None:
        """Block until the store holds `min_transitions` and a window can be drawn.

        Raises `BusyError` after `timeout` seconds. With no timeout it waits for good, unless the store can never hold
        so many: that raises `InvalidError`, or `EmptyError` for a snapshot.
        """
        store, stream = self.store, self._stream
        least = whole_number(min_transitions, "min_transitions", 0)
        if least > (store.capacity or least):
            raise InvalidError(f"{store.path} never holds {least:,}: its capacity is {store.capacity:,}")
        if log_of(store).frozen is not None and (len(store) < least or not stream.can_draw()):
            raise EmptyError(f"a snapshot never changes, and this one has {len(store):,} transitions")
        if not wait_until(lambda: len(store) >= least and stream.can_draw(recheck=True), timeout):
            held = len(store)
            reason = f"{store.path} holds {held:,} of {least:,} transitions" if held < least else stream.why_empty()
            raise BusyError(f"after {timeout:g} s, {reason}")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._stream.pickled_as(Sampler)

    def __repr__(self) -> str:
        return f"<Sampler of {str(self.store.path)!r}: {self.selection}, {self.window}>"
