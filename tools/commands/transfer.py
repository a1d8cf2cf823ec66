"""Commands that move episodes in and out: import, export and merge."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from replaystore.store.errors import InvalidError
from replaystore.tools.analysis.changes import MARK, UNMARKED, is_marked
from replaystore.tools.analysis.filter_language import Filter, warn_of_unseen_tags
from replaystore.tools.commands.shared_arguments import Json, Snapshot, Source, Where
from replaystore.tools.terminal.amounts import parse_amount
from replaystore.tools.terminal.printing import console, count, error_console, print_json, progress, text
from replaystore.tools.terminal.user_modules import find_modules_here

if TYPE_CHECKING:
    from replaystore.store import EpisodeInfo
    from replaystore.store.offline import ImportSummary

_DAMAGE_SHOWN = 5

Rename = Annotated[
    list[str] | None,
    typer.Option(metavar="OLD=NEW", help="Give a key another name in the store, as in fixed=top. Repeatable."),
]


def import_(
    source: Annotated[str, typer.Argument(help="A file, a folder, a quoted glob, an archive or a local Minari id.")],
    store: Annotated[str, typer.Argument(help="The store to create or add to.")],
    env: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Take the spaces and the step limit from this Gymnasium environment."),
    ] = None,
    max_episode_steps: Annotated[
        int | None, typer.Option(metavar="N", help="The time limit, for files that cannot flag it.")
    ] = None,
    actions_normalized: Annotated[
        bool | None,
        typer.Option(
            "--actions-normalized/--no-actions-normalized",
            help="Whether the file's actions are in [-1, 1] and must be scaled to the environment's bounds.",
            show_default=False,
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=NAME", help="Which column plays a role, as in obs=x,y or done=none. Repeatable."),
    ] = None,
    alignment: Annotated[
        str | None,
        typer.Option(
            metavar="WHERE",
            help="Where the action taken from a row's observation and its reward are: same-row, next-row, "
            "reward-next-row or final-row. By default the file's layout decides.",
        ),
    ] = None,
    rename: Rename = None,
    leave_out: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Don't read this column. * matches anything. Repeatable.")
    ] = None,
    header: Annotated[
        str | None,
        typer.Option(metavar="NAMES", help="The columns of a table that has no header, as in x,y,action,reward."),
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Import only this policy's agents.")] = None,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Import the sound episodes of a damaged source, and count the rest.")
    ] = False,
    codec: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN=CODEC", help="How to store a column, as in obs.top=jpeg:90, which is lossy. Repeatable."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Add offline data to a store. The format is recognised from the content."""
    from replaystore.store import offline

    if env is not None and ":" in env:
        find_modules_here()
    with progress(f"Importing {source}", 100) as update:
        summary = offline.import_source(
            source,
            store,
            progress=update,
            env=env,
            max_episode_steps=max_episode_steps,
            actions_normalized=actions_normalized,
            columns=_columns(column or []),
            alignment=alignment,
            rename=_renames(rename or []),
            leave_out=",".join(leave_out or []) or None,
            header=header,
            policy=policy,
            skip_damaged=skip_damaged,
            codecs=_pairs("--codec", codec or [], "COLUMN=CODEC, as in obs.top=jpeg:90", "codecs"),
        )
    if as_json:
        print_json(asdict(summary))
    else:
        for line in _import_lines(summary, store):
            console.print(text(line))
    for warning in summary.warnings:
        error_console.print(f"warning: {text(warning)}", style="yellow")


def _columns(pairs: list[str]) -> dict[str, str] | None:
    columns: dict[str, str] = {}
    for pair in pairs:
        role, equals, names = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InvalidError(f"--column takes ROLE=NAME, as in obs=state, not {pair!r}.")
        columns[role] = f"{columns[role]},{names}" if role in columns else names
    return columns or None


def _renames(pairs: list[str]) -> dict[str, str] | None:
    return _pairs("--rename", pairs, "OLD=NEW, as in fixed=top", "names")


def _pairs(option: str, pairs: list[str], form: str, values: str) -> dict[str, str] | None:
    found: dict[str, str] = {}
    for pair in pairs:
        name, _, value = (part.strip() for part in pair.partition("="))
        if not (name and value):
            raise InvalidError(f"{option} takes {form}, not {pair!r}.")
        if found.setdefault(name, value) != value:
            raise InvalidError(f"{option} gives {name!r} two {values}, {found[name]!r} and {value!r}. Keep one.")
    return found or None


def _import_lines(summary: "ImportSummary", store: str) -> Iterator[str]:
    endings = ", ".join(f"{amount:,} {ending}" for ending, amount in summary.endings.items())
    yield (
        f"Found {count(summary.transitions, 'transition')} in {count(summary.episodes, 'episode')} "
        f"({', '.join(summary.formats)}): {endings}."
    )
    if summary.repeats:
        yield f"Dropped {count(summary.repeats, 'step')} as repeats."
    if summary.problems:
        yield (
            f"Skipped {count(len(summary.problems), 'damaged place')}, "
            f"and {count(summary.skipped_episodes, 'episode')} that lost steps there:"
        )
        yield from (f"  {place}." for place in summary.problems[:_DAMAGE_SHOWN])
        if len(summary.problems) > _DAMAGE_SHOWN:
            yield "  --json lists the others."
    for kind, names in (("Infos", summary.infos), ("Extras", summary.extras)):
        if names:
            yield f"{kind}: {', '.join(names[:30])}{', ...' if len(names) > 30 else ''}."
    yield from (f"Assumed: {line}" for line in summary.assumed)
    yield _added(summary.added, summary.transitions, store)


def _added(added: int, total: int, store: str) -> str:
    earlier = f" It already had the other {total - added:,}." if added < total else ""
    if total and not added:
        return f"Added nothing: {store} already has all of them."
    return f"Added {count(added, 'transition')} to {store}.{earlier}"


@contextlib.contextmanager
def _filter(where: str | None) -> Iterator[Callable[["EpisodeInfo"], bool]]:
    """Warns afterwards of what the filter may have let through by mistake."""
    test, marked = None if where is None else Filter(where), 0
    offered: list[EpisodeInfo] = []

    def accepts(episode: "EpisodeInfo") -> bool:
        nonlocal marked
        offered.append(episode)
        is_chosen = test is None or test(episode)
        marked += is_chosen and is_marked(episode)
        return is_chosen

    try:
        yield accepts
    finally:
        if test:
            warn_of_unseen_tags(test, offered)
    if marked and MARK not in (where or ""):
        included = f"This includes {count(marked, 'episode')} marked for deletion."
        error_console.print(f"warning: {included} --where '{UNMARKED}' leaves such episodes out.", style="yellow")


def export(
    source: Source,
    output: Annotated[str, typer.Argument(help="The file to write, or the folder for Minari or LeRobot.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="minari, lerobot, d4rl, rllib-json, parquet, npz or csv. By default, by the suffix."
        ),
    ] = None,
    fps: Annotated[
        float | None,
        typer.Option(metavar="N", help="Steps a second, for LeRobot. By default a timestamp tells, or else it is 30."),
    ] = None,
    where: Where = None,
    snapshot: Snapshot = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write episodes in another tool's format."""
    from replaystore.store.offline import exporting
    from replaystore.tools.analysis.targets import open_for_reading

    exporting.check_output(Path(output).expanduser(), format, overwrite)
    with (
        _filter(where) as accepts,
        open_for_reading(source, snapshot) as store,
        progress(f"Writing {output}") as update,
    ):
        summary = exporting.export(
            store, output, format=format, fps=fps, where=accepts, overwrite=overwrite, progress=update
        )
    if as_json:
        print_json(asdict(summary))
        return
    amount = f"{count(summary.transitions, 'transition')} in {count(summary.episodes, 'episode')}"
    console.print(text(f"Wrote {amount} to {output} ({summary.format})."))
    if summary.dropped_steps:
        console.print(
            f"Left out {count(summary.dropped_steps, 'last step')} without the next observation that it needs."
        )


def merge(
    paths: Annotated[
        list[str], typer.Argument(metavar="SOURCE... STORE", help="The stores to copy from, then the one to copy to.")
    ],
    where: Where = None,
    capacity: Annotated[
        str, typer.Option(metavar="N", help="The new store's capacity in transitions, such as 500k.")
    ] = "none",
    rename: Rename = None,
    as_json: Json = False,
) -> None:
    """Copy episodes from several stores into one."""
    from replaystore.store import offline
    from replaystore.tools.analysis.targets import open_for_reading

    *sources, target = paths
    if not sources:
        raise InvalidError("Name one or more stores to copy from, then the store to copy to.")
    most = parse_amount("capacity", capacity)
    renames = _renames(rename or [])
    with _filter(where) as accepts, contextlib.ExitStack() as stack:
        stores = [stack.enter_context(open_for_reading(source)) for source in sources]
        with progress(f"Merging into {target}") as update:
            summary = offline.merge(stores, target, where=accepts, capacity=most, rename=renames, progress=update)
    if as_json:
        print_json(asdict(summary))
        return
    console.print(f"Chose {count(summary.transitions, 'transition')} in {count(summary.episodes, 'episode')}.")
    if summary.dropped_extras:
        console.print(text(f"Left out the columns that {target} cannot take: {', '.join(summary.dropped_extras)}."))
    console.print(text(_added(summary.added, summary.transitions, target)))
