"""Drawing the curves of several runs on one figure."""

import contextlib
import fnmatch
import logging
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import offset_copy

from unity_rl import windows
from unity_rl.errors import InputError
from unity_rl.files import absolute_path, printable, refuse_placeholder, refuse_wrong_file
from unity_rl.rollout.episode_scores import EpisodeTotals, TargetWindow
from unity_rl.settings.run import BehaviorSettings, RunSettings
from unity_rl.storage.episodes import Row, read_episodes
from unity_rl.storage.events import (
    EVALUATION_TAG,
    GROUP_RETURN_TAG,
    LENGTH_TAG,
    LESSON_PREFIX,
    RETURN_TAG,
    SECONDS_TAG,
    Point,
    read_scalars,
)
from unity_rl.storage.folder import EPISODES, EVENTS_PREFIX, is_folder_of, replacing
from unity_rl.storage.listing import find_runs, read_summary
from unity_rl.storage.ranking import ranked
from unity_rl.storage.run_settings import stored_settings

logger = logging.getLogger(__name__)

Curve = tuple[np.ndarray, np.ndarray]  # x and y
_SHARED_POINTS = 500
_TITLES = {RETURN_TAG: "Return", EVALUATION_TAG: "Evaluation return", LENGTH_TAG: "Episode length"}
_AXES = {"steps": "Steps", "time": "Seconds", "episodes": "Episodes, averaged over the agents"}
_COLUMNS = 3
MOST_PANELS = 60
_MOST_LESSONS_NAMED = 12
_NAMED_SEEDS = 3
_AXIS_POINTS = 32  # the height of the ticks and the label under a panel


@dataclass(frozen=True)
class RunCurves:
    path: Path
    settings: str | None  # all but the seed and the run's own place; None if they are not ours
    game: str | None  # what tells its game from others with these settings, if that is known
    has_ended: bool  # at its max_steps or its target
    behaviors: dict[str, dict[str, Curve]]  # by behaviour, then by tag
    settings_of: dict[str, BehaviorSettings] = field(default_factory=dict)  # by behaviour
    solved_at: dict[str, int] = field(default_factory=dict)  # an episode, by behaviour


def write_plot(
    runs: Sequence[Path], out: Path, against: str, smoothing: float, tags: Sequence[str] = ()
) -> list[RunCurves]:
    kind = out.suffix.lower().lstrip(".")
    if kind not in FigureCanvasBase.get_supported_filetypes() or kind == "pgf":  # that runs LaTeX
        raise InputError(f"--out is {out}. End its name with .png, .svg or .pdf.")
    curves = []
    for run in find_runs(runs):
        try:
            curves.append(read_run(run, against))
        except InputError as error:
            if run in runs:
                raise
            logger.warning("A run is left out. %s", error)
    if not curves:
        raise InputError(
            "None of these runs can be plotted. Give the folder of one that has trained."
        )
    with plain_text():
        figure = draw(curves, against, smoothing, tags)
        write_output(out, lambda file: figure.savefig(file, format=kind, dpi=120))
    return curves


def plain_text() -> contextlib.AbstractContextManager[None]:
    """A $ in a name is not mathematics, and no name may reach LaTeX."""
    return matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})


def write_output(out: Path, write: Callable[[IO[bytes]], object]) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            write(file)
    except OSError as error:
        problem = windows.explained(error, "Choose another --out.")
        raise InputError(f"Cannot write {out}: {problem}") from error


def draw(
    runs: Sequence[RunCurves], against: str, smoothing: float, tags: Sequence[str] = ()
) -> Figure:
    """A panel for each behaviour and quantity. Runs that differ only in seed share a colour."""
    if not (panels := _panels(runs, tags)):
        raise InputError(
            "These runs have finished no episode and no update, so there is nothing to plot. "
            "Train for longer."
        )
    groups = group_seeds(runs)
    colours = _colours(len(groups))
    names = _names([run.path for seeds in groups for run in seeds])
    _explain_split(groups, names)
    columns = min(len(panels), 2 if against == "episodes" else _COLUMNS)
    rows = -(-len(panels) // columns)
    width, height = (6.5, 4.2) if against == "episodes" else (4.5, 3.2)
    figure = Figure(figsize=(width * columns, height * rows + 0.5), layout="constrained")
    for number, (behavior, tag) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(printable(f"{behavior}: {_TITLES.get(tag, tag.removeprefix('Losses/'))}"))
        axes.set_xlabel(_AXES[against])
        if against == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        elif against == "episodes":
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        for colour, seeds in zip(colours, groups, strict=True):
            if logged := [run for run in seeds if tag in run.behaviors.get(behavior, {})]:
                _draw_group(axes, logged, behavior, tag, colour, against, smoothing)
                _mark_target(axes, logged, behavior, tag, colour, names)
                _mark_lessons(axes, logged, behavior, colour)
        if axes.get_legend_handles_labels()[0]:
            # Under the axis's label, since a curve may lie anywhere in the panel.
            below = offset_copy(axes.transAxes, figure, y=-_AXIS_POINTS, units="points")
            place = {"bbox_to_anchor": (0.5, 0), "bbox_transform": below}
            axes.legend(loc="upper center", fontsize="small", frameon=False, **place)
    figure.legend(
        [Line2D([], [], color=colour) for colour in colours],
        [printable(_label([names[run.path] for run in seeds])) for seeds in groups],
        loc="outside lower center",
        ncols=columns,
        frameon=False,
    )
    return figure


def read_run(run: Path, against: str) -> RunCurves:
    refuse_wrong_file(run, "a run's folder")
    files = list(run.glob(f"*/{EVENTS_PREFIX}*"))
    for path in files:
        refuse_placeholder(path)
    folders = sorted({path.parent for path in files})
    try:
        logged = {folder.name: read_scalars(folder) for folder in folders}
        rows = {each.name: read_episodes(each) for each in folders if against == "episodes"}
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {windows.explained(error)}") from error
    if not (any(logged.values()) or any(rows.values())):  # rows are written sooner
        raise InputError(
            f"{run} holds no TensorBoard points. Give the folder of a run that has trained, such "
            "as results/reacher."
        )
    behaviors = {name: _curves(scalars, against) for name, scalars in logged.items() if scalars}
    path, summary = absolute_path(str(run)), read_summary(run)
    has_ended = summary.get("status") in ("finished", "solved")
    settings = stored_settings(run)
    own = {folder.name: _settings_of(folder, settings) for folder in folders}
    solved_at = {}
    if against == "episodes":
        behaviors = {}
        for name in rows:
            window = TargetWindow(own[name].target_return, own[name].target_window)
            if curves := episode_curves(rows[name], window):
                behaviors[name] = curves
            if window.reached_at:
                solved_at[name] = window.reached_at
        if not behaviors:
            raise InputError(
                f"{run} has no episode that all its agents have finished, or no {EPISODES}, which "
                "mlagents-learn and unity-rl 0.1.0 did not write. Train on, or plot it against "
                "steps."
            )
    if settings is None:
        return RunCurves(path, None, None, has_ended, behaviors, own, solved_at)
    shared = settings.model_dump_json(exclude={"seed", "run_id", "results_dir", "base_port"})
    game = _game(settings, summary, folders)
    return RunCurves(path, shared, game, has_ended, behaviors, own, solved_at)


def episode_curves(rows: Sequence[Row], window: TargetWindow) -> dict[str, Curve]:
    """Of the episodes that every agent has finished. Their scores also go to ``window``."""
    completed = max((row.completed for row in rows), default=0)
    totals: dict[int, EpisodeTotals] = defaultdict(EpisodeTotals)
    lengths: Counter[int] = Counter()
    for row in rows:
        if row.episode <= completed and not row.noise_free:
            totals[row.episode].add(row.total_reward, row.group_return, row.warmup, row.counts)
            lengths[row.episode] += row.length
    if not (numbers := sorted(totals)):
        return {}
    for number in numbers:
        window.add(number, totals[number])
    x = np.array(numbers, float)
    return {
        RETURN_TAG: (x, np.array([totals[each].score for each in numbers])),
        LENGTH_TAG: (x, np.array([lengths[each] / totals[each].agents for each in numbers])),
    }


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """The mean of the last ``window`` values, or of all so far while there are fewer."""
    sums, ends = np.append(0, values.cumsum()), np.arange(1, len(values) + 1)
    return (sums[ends] - sums[np.maximum(ends - window, 0)]) / np.minimum(ends, window)


def group_seeds(runs: Sequence[RunCurves]) -> list[list[RunCurves]]:
    """Runs share a group only if they are known to differ in nothing but the seed."""
    groups: dict[object, list[RunCurves]] = {}
    for run in {run.path.resolve(): run for run in runs}.values():
        key = run.path if run.game is None else (run.settings, run.game)
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """s_t = Σ w^|k| y_{t+k} / Σ w^|k|, over as many points after t as before it.

    An average of earlier points alone would lag. This one ends at the last value.
    """
    places = np.arange(len(values))
    reach = np.minimum(places, places[::-1])

    def both_sides(series: np.ndarray) -> np.ndarray:
        return sum_behind(series) + sum_behind(series[::-1])[::-1] - series

    def sum_behind(series: np.ndarray) -> np.ndarray:
        """Σ w^k y_{t−k}, for k from 0 to t's reach."""
        running = np.array(list(accumulate(series, lambda s, y: weight * s + y, initial=0.0)))
        return running[1:] - weight ** (reach + 1) * running[places - reach]

    return both_sides(values) / both_sides(np.ones(len(values)))


def across_seeds(
    curves: Sequence[Curve], have_ended: Sequence[bool]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """x, and the lowest, median and highest of the curves there.

    A run that has ended keeps its last value, or only the slowest seeds would be left to count.
    """
    grid = np.unique(np.concatenate([x for x, _ in curves]))
    grid = grid[:: -max(1, len(grid) // _SHARED_POINTS)][::-1]
    values = [
        np.interp(grid, x, y, left=np.nan, right=y[-1] if has_ended else np.nan)
        for (x, y), has_ended in zip(curves, have_ended, strict=True)
    ]
    return grid, np.nanmin(values, axis=0), np.nanmedian(values, axis=0), np.nanmax(values, axis=0)


def _curves(scalars: dict[str, list[Point]], against: str) -> dict[str, Curve]:
    # Our clock stands still between a stop and a resume. mlagents-learn has only the wall's.
    clock = {point.step: point.value for point in scalars.get(SECONDS_TAG, [])}
    start = min(points[0].wall_time for points in scalars.values())
    curves = {}
    for tag, points in scalars.items():
        if finite := [point for point in points if np.isfinite(point.value)]:
            x = [
                point.step if against == "steps" else clock.get(point.step, point.wall_time - start)
                for point in finite
            ]
            curves[tag] = np.array(x, float), np.array([point.value for point in finite])
    return curves


def _settings_of(folder: Path, settings: RunSettings | None) -> BehaviorSettings:
    if settings is None:
        return BehaviorSettings()
    listed = (own for name, own in settings.per_behavior.items() if is_folder_of(name, folder))
    return next(listed, settings)


def _game(settings: RunSettings, summary: dict[str, Any], folders: list[Path]) -> str | None:
    """The fingerprint that the run recorded. Today's files may be those of a later build."""
    if settings.kind in ("gym", "standin") and str(settings.env).count(":") == 1:
        return settings.env  # it has no files of the user's
    if summary:
        return str(game) if (game := summary.get("game")) else None
    from unity_rl.storage.checkpoints import load_checkpoint  # this loads torch

    for path in (path for folder in folders for path in ranked(folder)[-1:]):
        with contextlib.suppress(InputError):
            return load_checkpoint(path).game
    return None


def _panels(runs: Sequence[RunCurves], wanted: Sequence[str]) -> list[tuple[str, str]]:
    tags: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for behavior, curves in run.behaviors.items():
            tags[behavior] |= curves.keys()
    known = sorted(set().union(*tags.values()))
    chosen = [*_TITLES, *(each for each in known if each.startswith("Losses/"))]
    if wanted:
        chosen = list(dict.fromkeys(tag for text in wanted for tag in _tags_like(text, known)))
    panels = [(name, tag) for name, logged in tags.items() for tag in chosen if tag in logged]
    if len(panels) > MOST_PANELS:
        logger.warning("Of %d curves, only the first %d are drawn.", len(panels), MOST_PANELS)
    return panels[:MOST_PANELS]


def _tags_like(text: str, known: list[str]) -> list[str]:
    """The tag itself; or else in any letter case, by its last part, or with * for any text."""
    pattern = text.casefold().replace("[", "[[]")
    found = [tag for tag in known if tag == text] or [
        tag
        for tag in known
        if any(fnmatch.fnmatchcase(tag.casefold(), start + pattern) for start in ("", "*/"))
    ]
    if not found:
        raise InputError(f"No curve has the tag '{text}'. These runs have: {', '.join(known)}.")
    return found


def _colours(count: int) -> list[str]:
    """All different: matplotlib's usual ones start again after ten."""
    usual = colormaps["tab10"]
    chosen = usual if count <= usual.N else colormaps["turbo"].resampled(count)
    return [to_hex(chosen(number)) for number in range(count)]


def _mark_lessons(axes: Axes, seeds: list[RunCurves], behavior: str, colour: str) -> None:
    """A dotted line at the first point that was logged in each new lesson."""
    for run in seeds:
        curves = run.behaviors[behavior]
        lessons = {tag: each for tag, each in curves.items() if tag.startswith(LESSON_PREFIX)}
        starts: dict[float, list[str]] = defaultdict(list)
        for tag, (x, y) in lessons.items():
            name = "lesson" if len(lessons) == 1 else tag.removeprefix(LESSON_PREFIX)[:20]
            for point in np.flatnonzero(np.diff(y.round())) + 1:
                starts[x[point]].append(f"{name} {y[point]:.0f}")
        for place, names in starts.items():
            axes.axvline(place, color=colour, linestyle=":", linewidth=1, alpha=0.7)
            if len(seeds) == 1 and len(starts) <= _MOST_LESSONS_NAMED:
                look = {"rotation": 90, "ha": "right", "va": "bottom", "size": "x-small"}
                at = {"transform": axes.get_xaxis_transform(), "color": colour}
                axes.text(place, 0.02, printable(", ".join(names)), look | at)


def _draw_group(
    axes: Axes,
    seeds: list[RunCurves],
    behavior: str,
    tag: str,
    colour: str,
    against: str,
    smoothing: float,
) -> None:
    curves = [run.behaviors[behavior][tag] for run in seeds]
    for x, y in curves:
        axes.plot(x, y, color=colour, alpha=0.3, linewidth=0.8)
    window = seeds[0].settings_of[behavior].target_window
    smooth = [
        (x, moving_average(y, window) if against == "episodes" else smoothed(y, smoothing))
        for x, y in curves
    ]
    x, lowest, median, highest = across_seeds(smooth, [run.has_ended for run in seeds])
    axes.plot(x, median, color=colour, linewidth=2, marker="o" if len(x) == 1 else "")
    if len(curves) > 1:
        axes.fill_between(x, lowest, highest, color=colour, alpha=0.15, linewidth=0)


def _mark_target(
    axes: Axes, seeds: list[RunCurves], behavior: str, tag: str, colour: str, names: dict[Path, str]
) -> None:
    own = seeds[0].settings_of[behavior]
    targets = {RETURN_TAG: own.target_return, EVALUATION_TAG: own.evaluation.target_return}
    # TensorBoard's return is without the group's, which the target includes.
    lacks_groups = tag == RETURN_TAG and GROUP_RETURN_TAG in seeds[0].behaviors[behavior]
    if (target := targets.get(tag)) is None or lacks_groups:
        return
    if (label := f"Target: {target:g}") not in axes.get_legend_handles_labels()[1]:
        axes.axhline(target, color="0.3", linestyle="--", linewidth=1, label=label)
    episodes = []
    for run in seeds:
        if episode := run.solved_at.get(behavior):
            episodes.append(episode)
            line = axes.axvline(episode, color=colour, linestyle=":", linewidth=1)
            logger.info(
                "In %s, the last %d episodes of '%s' first averaged %g at episode %s.",
                *(names[run.path], own.target_window, behavior, target, f"{episode:,}"),
            )
    if episodes:
        listed = ", ".join(map(str, sorted(episodes)))
        label = f"Reached by the mean of {own.target_window} at episode {listed}"
        line.set_label(textwrap.fill(label))


def _names(paths: list[Path]) -> dict[Path, str]:
    """Each folder's name, with as much of its path as tells it from the others."""
    names: dict[Path, str] = {}
    for depth in range(max(len(path.parts) for path in paths), 0, -1):
        endings = {path: Path(*path.parts[-depth:]).as_posix() for path in paths}
        counts = Counter(endings.values())
        names |= {path: ending for path, ending in endings.items() if counts[ending] == 1}
    return names


def _label(seeds: list[str]) -> str:
    names = ", ".join(seeds[:_NAMED_SEEDS])
    more = ", ..." if len(seeds) > _NAMED_SEEDS else ""
    return names if len(seeds) == 1 else f"{names}{more} (median and range of {len(seeds)} seeds)"


def _explain_split(groups: list[list[RunCurves]], names: dict[Path, str]) -> None:
    for settings in dict.fromkeys(first.settings for first, *_ in groups if first.settings):
        alike = [first for first, *_ in groups if first.settings == settings]
        if len(alike) > 1:
            logger.info(
                "The runs %s have the same settings, but are not drawn as seeds of one experiment, "
                "since %s.",
                ", ".join(names[run.path] for run in alike),
                "they played different builds of the game"
                if all(run.game for run in alike)
                else "nothing records that they played the same build of the game",
            )
