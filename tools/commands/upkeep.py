"""delete, compact, tag and resize: looking after a store."""

import json
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich import filesize

from replaystore.store.errors import InvalidError, StateError
from replaystore.tools.analysis.changes import change_held
from replaystore.tools.analysis.selecting import select_episodes
from replaystore.tools.commands.shared_arguments import Json, Target, Where, Yes
from replaystore.tools.terminal.amounts import parse_amount
from replaystore.tools.terminal.printing import (
    confirm,
    count,
    error_console,
    print_outcome,
    progress,
)
from replaystore.tools.terminal.tags import parse_tags

if TYPE_CHECKING:
    from replaystore.store import EpisodeInfo, Store

All = Annotated[bool, typer.Option("--all", help="Every episode.")]


def delete(
    target: Target,
    ids: Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="The episodes.")] = None,
    where: Where = None,
    everything: All = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Delete episodes, by id or by filter."""
    from replaystore.tools.analysis.targets import open_for_editing

    with open_for_editing(target) as store:
        chosen = _chosen(store, ids or [], where, everything)
        if writing := [episode for episode in chosen if episode.ending == "open"]:
            if ids:
                raise StateError(f"Episode {writing[0].id} is still being written. Delete it once it has ended.")
            error_console.print(f"Leaving out {_named(writing)}, still being written.")
            chosen = [episode for episode in chosen if episode.ending != "open"]
        if chosen:
            amount = f"{_transitions(chosen):,} of the {count(len(store), 'transition')} in {store.path}"
            confirm(f"This deletes {_named(chosen)} for good: {amount}.", yes)
            chosen = change_held(store, chosen, store.delete)
    outcome = {"deleted": [episode.id for episode in chosen], "deleted_transitions": _transitions(chosen)}
    print_outcome(f"Deleted {count(len(chosen), 'episode')}." if chosen else "No episode matches.", outcome, as_json)


def compact(target: Target, as_json: Json = False) -> None:
    """Give back the space of deleted episodes and superseded tags. No step is lost, and no id changes."""
    from replaystore.tools.analysis.targets import open_for_editing

    with open_for_editing(target) as store:
        before = _bytes_on_disk(store)
        with progress(f"Compacting {store.path}") as update:
            store.compact(progress=update)
        after, pinned = _bytes_on_disk(store), store.snapshot_bytes()
    sentence = f"The store takes {filesize.decimal(after)}, and took {filesize.decimal(before)}."
    if pinned:
        sentence += f" Its snapshots, and the checkpoints of runs, keep {filesize.decimal(pinned)}."
    print_outcome(sentence, {"bytes_before": before, "bytes_on_disk": after, "snapshot_bytes": pinned}, as_json)


def _bytes_on_disk(store: "Store") -> int:
    return sum(on_disk for on_disk, _ in store.disk_usage().values())


def tag(
    target: Target,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]... [NAME=VALUE]...", help="Episodes, and tags to set. A value is JSON or text."),
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Remove this tag. Repeatable.")] = None,
    where: Where = None,
    everything: All = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Set or remove episodes' tags."""
    from replaystore.tools.analysis.targets import open_for_editing

    ids, tags = _ids_and_tags(words or [])
    remove = [name.removeprefix("tags.") for name in remove or []]
    if not tags and not remove:
        raise InvalidError("Give a tag to set, as in success=true, or --remove NAME.")
    if both := tags.keys() & set(remove):
        raise InvalidError(f"The tag {min(both)!r} is both set and removed. Choose one.")
    changes = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in tags.items()]
    change = ", ".join(changes + [f"no {name}" for name in remove])
    with open_for_editing(target) as store:
        chosen = _chosen(store, ids, where, everything)
        if losing := sum(_loses_a_value(episode.tags, tags, remove) for episode in chosen):
            confirm(f"This tags {_named(chosen)} in {store.path}: {change}. An old value is lost in {losing:,}.", yes)
        if chosen:
            chosen = change_held(store, chosen, partial(store.tag, tags=tags, remove=remove))
    sentence = f"Tagged {count(len(chosen), 'episode')}: {change}." if chosen else "No episode matches."
    print_outcome(sentence, {"tagged": [episode.id for episode in chosen]}, as_json)


def _loses_a_value(old: dict[str, Any], new: dict[str, Any], remove: list[str]) -> bool:
    return any(name in old for name in remove) or any(old.get(name, value) != value for name, value in new.items())


def _ids_and_tags(words: list[str]) -> tuple[list[int], dict[str, Any]]:
    ids = {word: int(word) for word in words if word.isdecimal() and len(word) < 20}
    try:
        return list(ids.values()), parse_tags(word for word in words if word not in ids)
    except InvalidError as error:
        raise InvalidError(f"{error} An episode's id is a whole number, and a filter goes after --where.") from None


def _chosen(store: "Store", ids: list[int], where: str | None, everything: bool) -> list["EpisodeInfo"]:
    from replaystore.tools.analysis.step_ranges import find_episode

    if everything == (bool(ids) or where is not None):
        raise InvalidError("Say which episodes: by their ids or --where FILTER, or else --all.")
    return select_episodes(where)([find_episode(store, id) for id in sorted(set(ids))] if ids else store.episodes())


def _transitions(episodes: list["EpisodeInfo"]) -> int:
    return sum(episode.length - episode.first_step for episode in episodes)


def _named(episodes: list["EpisodeInfo"]) -> str:
    ids = ", ".join(str(episode.id) for episode in episodes[:8]) + (", ..." if len(episodes) > 8 else "")
    return f"{count(len(episodes), 'episode')} ({ids})"


def resize(
    target: Target,
    capacity: Annotated[str | None, typer.Option(metavar="N", help="Transitions, such as 500k, or none.")] = None,
    max_bytes: Annotated[str | None, typer.Option(metavar="SIZE", help="Disk space, such as 20GB, or none.")] = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Change how much a store may hold. The oldest transitions make way."""
    from replaystore.tools.analysis.targets import open_for_editing

    given = {"capacity": capacity, "max_bytes": max_bytes}
    bounds = {name: parse_amount(name, value) for name, value in given.items() if value is not None}
    if not bounds:
        raise InvalidError("Give --capacity, --max-bytes or both.")
    with open_for_editing(target) as store:
        before = len(store)
        if losses := _losses(store, bounds.get("capacity"), bounds.get("max_bytes")):
            confirm(f"This shrinks {store.path}: {'; '.join(losses)}.", yes)
        store.resize(**bounds)
        held, most, most_bytes = len(store), store.capacity, store.max_bytes
    space = filesize.decimal(most_bytes) if most_bytes else "none"
    limits = f"Capacity {f'{most:,}' if most else 'none'}, size limit {space}."
    outcome = {"capacity": most, "max_bytes": most_bytes, "transitions": held}
    print_outcome(f"{limits} It holds {count(held, 'transition')}, and held {before:,}.", outcome, as_json)


def _losses(store: "Store", capacity: int | None, max_bytes: int | None) -> list[str]:
    losses = []
    if capacity is not None and capacity < len(store):
        losses.append(
            f"the oldest {len(store) - capacity:,} of its {count(len(store), 'transition')} are evicted for good"
        )
    if max_bytes is not None and (store.max_bytes is None or max_bytes < store.max_bytes):
        used, limit = map(filesize.decimal, (_bytes_on_disk(store) - store.snapshot_bytes(), max_bytes))
        losses.append(f"it takes {used}, and the oldest transitions are evicted to keep it within {limit}")
    return losses
