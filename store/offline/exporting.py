"""Writes a store's episodes in another tool's format."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from replaystore.store.episodes import Where, check_fit, check_where
from replaystore.store.errors import InvalidError
from replaystore.store.format.paths import is_store
from replaystore.store.integrity.soundness import Span, check_listing, check_steps
from replaystore.store.offline.cache import reading
from replaystore.store.offline.decoding.litter import is_litter
from replaystore.store.offline.formats.export_blocks import Chosen, ChosenEpisodes
from replaystore.store.offline.formats.other_store import tell_what_stays_behind
from replaystore.store.offline.formats.registry import EXPORTERS
from replaystore.store.progress import Progress, counting, silent
from replaystore.store.store import Store
from replaystore.store.system.files import disk_errors, sync_file, sync_folder

_DRAFT = ".export-"


@dataclass(kw_only=True)
class ExportSummary:
    """What `export` wrote."""

    format: str
    """The name of the format."""
    episodes: int
    """The number of episodes written."""
    transitions: int
    """The number of their transitions."""
    dropped_steps: int
    """Last steps that were left out because they lack the next observation, which the format needs."""


def export(
    store: str | os.PathLike[str] | Store,
    output: str | os.PathLike[str],
    *,
    format: str | None = None,
    fps: float | None = None,
    where: Where | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ExportSummary:
    """Write a store's episodes to the file or folder `output`, in another tool's format.

    - `store`: a `Store`, or anything that `open_input` takes.
    - `format`: "minari", "lerobot", "d4rl", "rllib-json", "parquet", "npz" or "csv". By default the output's suffix
      decides.
    - `fps`: the steps a second, for LeRobot only.
    - `where`: a function of an `EpisodeInfo` that says whether to write its episode.
    - `overwrite`: replace an output that exists.
    - `progress`: called as `progress(done, total, note)`.

    The call blocks until the output is there, which is whole or not at all. Raises `DamagedError` if a step fails its
    checksum, and `InvalidError` if no episode is chosen, or if the output exists and may not be replaced.
    """
    check_where(where)
    target, progress = Path(output).expanduser().resolve(), progress or silent
    format = check_output(target, format, overwrite)
    if fps is not None and format != "lerobot":
        raise InvalidError(f"Only LeRobot's format has an fps, and this is {format}. Leave --fps out.")
    if fps is not None and not (isinstance(fps, int | float) and 0 < fps < math.inf):
        raise InvalidError(f"fps must be a number above 0, not {fps!r}.")
    with reading(store, progress) as opened:
        check_listing(opened)
        check_fit(where, [opened.uuid], held := opened.episodes())
        infos = [info for info in held if where is None or where(info)]
        chosen = [Chosen(info, info.length - info.first_step, info.has_final_observation) for info in infos]
        if not chosen:
            raise InvalidError("No episode matches the filter." if len(opened) else f"{opened.path} has no episodes.")
        total = sum(episode.length for episode in chosen)
        spans = [Span(info, info.first_step, info.length) for info in infos]
        check_steps(opened, spans, counting(progress, total, "checking"))
        episodes = ChosenEpisodes(opened, chosen, counting(progress, total, "steps"), fps)
        with disk_errors(target), _draft(target) as draft:
            EXPORTERS[format].write(episodes, draft, target)
        tell_what_stays_behind(opened, episodes.not_copied)
    steps = sum(episode.length for episode in episodes.chosen)
    return ExportSummary(
        format=format, episodes=len(episodes.chosen), transitions=steps, dropped_steps=episodes.dropped
    )


def check_output(target: Path, format: str | None, overwrite: bool) -> str:
    """The format to write."""
    by_suffix = (name for name, exporter in EXPORTERS.items() if target.suffix.lower() in exporter.suffixes)
    chosen = format or next(by_suffix, None)
    if chosen not in EXPORTERS:
        problem = f"There is no format {format!r}" if format else f"The name {target.name!r} does not tell the format"
        raise InvalidError(f"{problem}. Pass --format with one of {', '.join(EXPORTERS)}.")
    if store := next(filter(is_store, target.resolve().parents), None):
        raise InvalidError(f"{target} lies inside the store {store}, which holds no other files. Write it elsewhere.")
    if target.is_dir():
        entries = [name for name in os.listdir(target) if not (is_litter(name) or name.startswith(_DRAFT))]
        marker = EXPORTERS[chosen].marker
        if not entries and marker:
            return chosen
        if not marker or {*entries} != {"data", Path(marker).parts[0]} or not (target / marker).is_file():
            raise InvalidError(f"{target} is a folder, which an export does not replace. Name a new file or folder.")
    if target.exists() and not overwrite:
        raise InvalidError(f"{target} exists. Choose another name, or pass --overwrite.")
    return chosen


@contextlib.contextmanager
def _draft(target: Path) -> Iterator[Path]:
    """A folder that is there stays, with its owner and mode: it may be a team's, or a mount point."""
    home = target if target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=home) as folder:
        draft = Path(folder, "new")
        yield draft
        for path in (draft, *draft.rglob("*")):
            sync_file(path)
        if home == target:  # the old metadata goes first and the new comes last, so no reader finds a mixture
            parts = sorted(part.name for part in draft.iterdir())
            for name in (name for name in reversed(parts) if (target / name).exists()):
                shutil.move(target / name, Path(folder, f"old-{name}"))
            for name in parts:
                (draft / name).replace(target / name)
        else:
            if target.exists() and draft.is_dir():
                shutil.move(target, Path(folder, "old"))
            elif target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        sync_folder(home)
