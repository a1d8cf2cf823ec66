"""plot: returns, traces and learning curves as PNG or SVG."""

from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from replaystore.store.errors import InvalidError, NotFoundError
from replaystore.tools.analysis import comparison
from replaystore.tools.analysis.curves import HEADLINE, METRICS_FILE
from replaystore.tools.analysis.filter_language import Filter, warn_of_unseen_tags
from replaystore.tools.analysis.run_folders import RunFolder, Sources, folder_of, runs_in
from replaystore.tools.analysis.targets import known_name, open_for_reading
from replaystore.tools.commands.shared_arguments import Json, Snapshot, Where
from replaystore.tools.terminal.output_files import file_kind, replacing
from replaystore.tools.terminal.printing import count, error_console, print_outcome, text


def plot(
    sources: Annotated[list[str], typer.Argument(metavar="STORE...", help="Stores, run folders or offline files.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png or .svg file.")] = Path("plot.png"),
    episode: Annotated[int | None, typer.Option(metavar="ID", help="Plot this episode's traces.")] = None,
    metric: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Plot this key of the runs' metrics. Repeatable.")
    ] = None,
    where: Where = None,
    smooth: Annotated[int | None, typer.Option(min=1, help="How many points the running mean takes in.")] = None,
    snapshot: Snapshot = None,
    as_json: Json = False,
) -> None:
    """Plot a store's returns over time, an episode's traces, or runs' learning curves."""
    kind = file_kind(output, "png", "svg")
    picks_episodes = where is not None or snapshot is not None
    if episode is not None and (len(sources) > 1 or metric or where is not None or smooth):
        raise InvalidError("--episode takes one store, and none of --metric, --where and --smooth.")
    if metric and picks_episodes:
        raise InvalidError("--where and --snapshot pick a store's episodes, and --metric reads a run's log. Give one.")
    with replacing(output) as partial:
        if episode is not None:
            drawn = _plot_episode(sources[0], snapshot, episode, partial, kind)
        elif metric or (not picks_episodes and all(map(_has_curves, sources))):
            drawn = _plot_curves(sources, metric or [], smooth, partial, kind)
        else:
            drawn = _plot_returns(sources, snapshot, where, smooth, partial, kind)
    print_outcome(f"Wrote {output}: {drawn}.", {"path": output}, as_json)


def _has_curves(source: str) -> bool:
    """A run's store stands for its episodes, and so does a run that has logged nothing yet."""
    logs = [Path(run).expanduser() for run in runs_in(source) or [source]]
    logs = [log if log.name == METRICS_FILE else log / METRICS_FILE for log in logs]
    return any(log.is_file() and log.stat().st_size for log in logs)


def _plot_episode(source: str, snapshot: str | None, id: int, path: Path, kind: str) -> str:
    from replaystore.tools.analysis.step_ranges import find_episode, held_steps
    from replaystore.tools.analysis.traces import episode_traces
    from replaystore.tools.media import plots

    with open_for_reading(source, snapshot) as store:
        episode = find_episode(store, id)
        traces = episode_traces(store, episode, held_steps(episode))
    with plots.panels(path, kind, len(traces)) as stack:
        plots.draw_traces(stack, episode, traces)
    return f"the traces of episode {id}"


def _plot_curves(sources: list[str], metrics: list[str], smooth: int | None, path: Path, kind: str) -> str:
    from replaystore.tools.media import plots

    for source in sources:
        if not _has_curves(source):
            raise NotFoundError(f"{source} has no line of {METRICS_FILE}. Learning curves come from run folders.")
    runs = [RunFolder(source, folder).read() for source in Sources(sources) if (folder := folder_of(source))]
    if not (names := comparison.metric_names(runs)) and (problems := [each for run in runs for each in run.problems]):
        raise InvalidError(problems[0])
    for run in runs:
        for alarm in comparison.alarms(run):
            error_console.print(text(f"warning: {run.source}: {alarm}"), style="yellow")
    metrics = [known_name(name, names, "metric") for name in metrics]
    metrics = metrics or [name for name in names if name.endswith(HEADLINE)] or [n for n in names if n.endswith("loss")]
    if not metrics:
        raise InvalidError(f"No return or loss is logged yet. --metric takes: {', '.join(names[:30]) or 'nothing'}.")
    with plots.panels(path, kind, len(metrics)) as stack:
        plots.draw_curves(stack, comparison.settings_of(runs), metrics, smooth)
    return f"{', '.join(metrics)} of {count(len(runs), 'run')}"


def _plot_returns(
    sources: list[str], snapshot: str | None, where: str | None, smooth: int | None, path: Path, kind: str
) -> str:
    from replaystore.tools.analysis.store_summary import finished
    from replaystore.tools.media import plots

    accepts, held = None if where is None else Filter(where), {}
    for source in sources:
        with open_for_reading(source, snapshot) as store:
            held[source] = store.episodes()
    if accepts:
        warn_of_unseen_tags(accepts, chain(*held.values()))
    episodes = {source: finished(list(filter(accepts, listed))) for source, listed in held.items()}
    if not (total := sum(map(len, episodes.values()))):
        raise InvalidError("No episode matches the filter." if where else "There are no episodes to plot yet.")
    with plots.panels(path, kind, 1) as (axes,):
        plots.draw_returns(axes, episodes, smooth)
    return f"the returns of {count(total, 'episode')}"
