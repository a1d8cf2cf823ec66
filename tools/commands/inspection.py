"""info, episodes and stats: what a store holds."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich import filesize

from replaystore.store.errors import InvalidError
from replaystore.tools.analysis.filter_language import parse_field
from replaystore.tools.analysis.selecting import filter_of_ids, select_episodes, sort_episodes
from replaystore.tools.commands.shared_arguments import Json, Snapshot, Source, Where
from replaystore.tools.terminal.printing import (
    console,
    count,
    number,
    print_json,
    print_outcome,
    print_table,
    progress,
    text,
)

MOST_TAGS = 12
MOST_TAG_COLUMNS = 6
LONGEST_FILTER_SHOWN = 400


def info(source: Source, snapshot: Snapshot = None, as_json: Json = False) -> None:
    """Summarise a store: spaces, counts, returns, tags, size and who is writing."""
    from replaystore.tools.analysis.store_summary import describe_store
    from replaystore.tools.analysis.targets import open_for_reading

    with open_for_reading(source, snapshot) as store:
        summary = describe_store(store, store.episodes())
    if as_json:
        return print_json(summary)
    lines = [(text(label), text(value)) for label, value in _info_lines(summary)]
    width = max(len(label) for label, _ in lines) + 2
    for label, value in lines:
        console.print(label.ljust(width), style="bold", end="")
        console.print(value)


def _info_lines(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    capacity = f"capacity {summary['capacity']:,}" if summary["capacity"] else "no capacity set"
    endings = ", ".join(f"{amount:,} {ending}" for ending, amount in summary["endings"].items() if amount)
    yield "store", summary["path"]
    yield "transitions", f"{summary['transitions']:,} ({capacity}, {summary['num_added']:,} ever added)"
    yield "episodes", f"{summary['episodes']:,} ({endings})" if endings else "0"
    for name in ("returns", "lengths"):
        if spread := summary[name]:
            line = ", ".join(f"{key} {number(spread[key])}" for key in ("mean", "std", "min", "median", "max"))
            yield name, line + (f"; {spread['not_finite']:,} not finite" if spread["not_finite"] else "")
    for name, column in summary["columns"].items():
        yield name, column["space"]
    yield from _tag_lines(summary["tags"])
    limit = f", limit {filesize.decimal(summary['max_bytes'])}" if summary["max_bytes"] else ""
    yield (
        "on disk",
        f"{filesize.decimal(summary['bytes_on_disk'])} ({filesize.decimal(summary['raw_bytes'])} of raw data{limit})",
    )
    compressed = [
        f"{name} {ratio:.1f} times ({summary['codecs'][name]})" for name, ratio in summary["compression"].items()
    ]
    yield "compression", ", ".join(compressed) or "none"
    yield "priority sets", ", ".join(summary["priority_sets"]) or "none"
    if summary["derived_columns"]:
        yield "derived columns", ", ".join(summary["derived_columns"])
    pinned = f" ({filesize.decimal(summary['snapshot_bytes'])} on disk are kept only for them, outside any limit)"
    yield "snapshots", ", ".join(summary["snapshots"]) + pinned if summary["snapshots"] else "none"
    yield "live writers", ", ".join(f"pid {pid}" for pid in summary["live_writers"]) or "none"


def _tag_lines(tags: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from replaystore.tools.analysis.store_summary import tag_label

    for name, tag in list(tags.items())[:MOST_TAGS]:
        values = [f"{tag_label(each['value'], 40)} ({each['episodes']:,})" for each in tag["commonest"][:4]]
        more = f" and {tag['distinct'] - len(values):,} more" if tag["distinct"] > len(values) else ""
        yield f"tags.{tag_label(name, 30)}", ", ".join(values) + more
    if len(tags) > MOST_TAGS:
        yield "tags", f"and {len(tags) - MOST_TAGS:,} more, which --json lists"


def episodes(
    source: Source,
    where: Where = None,
    sort: Annotated[str, typer.Option(metavar="FIELD", help="Such as return, length or tags.run.")] = "id",
    descending: Annotated[bool, typer.Option("--descending", help="Highest first.")] = False,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=0, help="List no more than this many.")] = None,
    snapshot: Snapshot = None,
    as_json: Json = False,
) -> None:
    """List episodes, filtered and sorted."""
    from replaystore.tools.analysis.store_summary import attributes, common_tag_names, tag_label
    from replaystore.tools.analysis.targets import open_for_reading

    select = select_episodes(where)
    parse_field(sort)
    with open_for_reading(source, snapshot) as store:
        listed = sort_episodes(select(store.episodes()), sort, descending)[:limit]
    if as_json:
        return print_json([attributes(episode) for episode in listed])

    fields = {"id": "id", "return": "total_reward", "length": "length", "ending": "ending"}
    unset = {"first_step": 0, "seed": None, "group": None}
    fields |= {name: name for name in unset if any(getattr(episode, name) != unset[name] for episode in listed)}
    tags = common_tag_names(listed, MOST_TAG_COLUMNS + 1)
    tags, has_more = tags[:MOST_TAG_COLUMNS], len(tags) > MOST_TAG_COLUMNS

    def row(episode: Any) -> Iterator[Any]:
        yield from (getattr(episode, name) for name in fields.values())
        yield from (tag_label(episode.tags[name]) if name in episode.tags else None for name in tags)
        if has_more:
            yield tag_label({name: value for name, value in episode.tags.items() if name not in tags})

    header = [*fields, *(f"tags.{tag_label(name, 30)}" for name in tags), *["other tags"] * has_more]
    print_table(header, (list(row(episode)) for episode in listed))


def stats(
    source: Source,
    where: Where = None,
    snapshot: Snapshot = None,
    filter_of: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="Print only the filter of one kind of finding, or of all `suspects`."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Each column's range, mean and deviation, and the episodes that look wrong, with filters that name them."""
    from replaystore.tools.analysis import findings
    from replaystore.tools.analysis.column_stats import FIGURES, measure, table_rows
    from replaystore.tools.analysis.episode_measures import Measures
    from replaystore.tools.analysis.targets import known_name, open_for_reading

    select = select_episodes(where)
    if filter_of is not None:
        known_name(filter_of, [*findings.TITLES, "suspects"], "kind of finding")
    with open_for_reading(source, snapshot) as store:
        chosen, measures = select(store.episodes()), Measures(store)
        with progress("Checking episodes", 100) as update:
            for share in measures.follow(chosen):
                update(100 * share)
        found = findings.find(chosen, measures)
        if filter_of is not None:
            ids = findings.suspects(found) if filter_of == "suspects" else findings.ids_of(found, filter_of)
            return _print_filter(filter_of_ids(ids.tolist()), as_json)
        with progress("Reading steps", sum(episode.length - episode.first_step for episode in chosen)) as update:
            report = measure(store, chosen, update) | findings.report(found, where)
        rows = [[row["name"], *(row[key] for key in FIGURES)] for row in table_rows(store, report)]
    if as_json:
        return print_json(report)
    print_table(["column", "min", "max", "mean", "std", "not finite"], rows)
    console.print(f"\n{count(report['transitions'], 'transition')} in {count(report['episodes'], 'episode')}.")
    for warning in report["warnings"]:
        if warning["message"] not in (finding.message for finding in found):
            console.print(f"warning: {text(warning['message'])}", style="yellow")
    for finding in report["findings"]:
        heading = f"{findings.TITLES[finding['kind']]}, {count(finding['episodes'], 'episode')}"
        console.print(f"warning: {heading}. {text(finding['message'])}", style="yellow")
        console.print(text(f"  --where {_in_a_shell(finding, 'where', finding['kind'], source, where, snapshot)}"))
    if (suspects := report["suspects"])["episodes"]:
        console.print(f"To leave out {count(suspects['episodes'], 'suspect episode')}, in export or merge:")
        console.print(text(f"  --where {_in_a_shell(suspects, 'keep', 'suspects', source, where, snapshot)}"))


def _print_filter(where: str | None, as_json: bool) -> None:
    if where is None:
        raise InvalidError("These episodes are too many for one filter. Take a part, as with --where 'id < 500000'.")
    print_outcome(where, {"where": where}, as_json)


def _in_a_shell(
    entry: dict[str, Any], key: str, kind: str, source: str, where: str | None, snapshot: str | None
) -> str:
    """The filter as one argument. In place of a long one stands the command that prints it."""
    if entry[key] and len(entry[key]) <= LONGEST_FILTER_SHOWN:
        return shlex.quote(entry[key])
    options = {"--where": where, "--snapshot": snapshot, "--filter-of": kind}
    words = [word for name, value in options.items() if value is not None for word in (name, value)]
    printed = f"$({shlex.join(['replaystore', 'stats', source, *words])})"
    return f'"not ({printed})"' if key == "keep" else f'"{printed}"'
