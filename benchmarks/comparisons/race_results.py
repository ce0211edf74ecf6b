"""The race's scenes, its file of results, and the table and the plot that are made of that."""

import copy
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from measuring import spread, to_markdown, write_section

from comparisons.race_scoring import best_score, first_to_reach, mean_score, target_of

FORMAT_VERSION = 1
TRAINERS = PEER, OURS = "mlagents-learn", "unity-rl"

Run = dict[str, Any]


class Scene(NamedTuple):
    title: str
    config: str | None  # Unity's file
    score: float | None
    seeds: int
    interval: int  # steps between saves
    group_size: int = 1  # teammates share a result, so so many times the episodes are played
    parameters: tuple[tuple[str, float], ...] = ()  # of the curriculum's last lesson
    unity_model: str | None = None  # in a game of two teams, the opponent
    takes_agents: bool = False  # so all of an evaluation's episodes can be played at once


SCENES = {
    scene.title.lower(): scene
    for scene in (
        Scene("3DBall", "ppo_3DBall.yaml", 90, 5, 6000, takes_agents=True),
        Scene("GridWorld", "ppo_GridWorld.yaml", 0.8, 3, 5000),
        Scene("GridWorldColab", "ppo_GridWorld.yaml", 0.8, 3, 5000),
        Scene("PushBlock", "ppo_PushBlock.yaml", 4.5, 5, 10_000),
        Scene("Reacher", None, 30, 3, 60_000, takes_agents=True),  # Unity has withdrawn its file
        Scene("Hallway", "ppo_Hallway.yaml", 0.6, 3, 50_000),
        Scene("Sorter", "ppo_Sorter_curriculum.yaml", 7, 3, 50_000, 1, (("num_tiles", 20),)),
        Scene("Pyramids", "ppo_Pyramids.yaml", 1.4, 3, 50_000),
        Scene("FoodCollector", "ppo_FoodCollector.yaml", None, 3, 20_000),
        Scene("PushBlockCollab", "poca_PushBlockCollab.yaml", None, 3, 50_000, 3),
        Scene("DungeonEscape", "poca_DungeonEscape.yaml", None, 3, 50_000, 3),
        Scene("SoccerTwos", "poca_SoccerTwos.yaml", None, 3, 100_000, 2, (), "SoccerTwos.onnx"),
    )
}
# Ours, for which Unity's file for its smallest camera scene stands in. Only auto races on them.
CAMERA_SCENES = {
    scene.title.lower(): scene
    for scene in (
        Scene("Overhead", "ppo_GridWorld.yaml", 0.8, 5, 2000),
        Scene("FirstPerson", "ppo_GridWorld.yaml", 0.7, 5, 2000),
        Scene("Pellets", "ppo_GridWorld.yaml", 1.6, 5, 2000),
    )
}
ALL_SCENES = SCENES | CAMERA_SCENES


class Goal(NamedTuple):
    score: float
    steps: int
    interval: int  # steps between saves


class Results:
    """Every finished run. Those of one file share a time limit."""

    def __init__(self, path: Path, limit: float) -> None:
        self.path = path
        empty = {"format_version": FORMAT_VERSION, "limit_seconds": limit, "runs": []}
        stored = json.loads(path.read_bytes()) if path.exists() else empty
        if stored["format_version"] != FORMAT_VERSION:
            sys.exit(f"{path} has format {stored['format_version']}, and not {FORMAT_VERSION}.")
        self.limit: float = stored["limit_seconds"]
        self.runs: list[Run] = stored["runs"]

    def of(self, scene: str, trainer: str) -> dict[int, Run]:
        """By seed."""
        return {r["seed"]: r for r in self.runs if (r["scene"], r["trainer"]) == (scene, trainer)}

    def is_finished(self, scene: str) -> bool:
        return all(len(self.of(scene, trainer)) >= SCENES[scene].seeds for trainer in TRAINERS)

    def target(self, scene: str) -> float | None:
        curves = [run["curve"] for run in self.of(scene, PEER).values()]
        return target_of(SCENES[scene].score, curves)

    def early_goal(self, run: Run) -> Goal | None:
        """What lets a run stop early. Ours must first take as many steps as the peer's of that
        seed took, so that their final scores can be compared."""
        name = run["scene"]
        scene, peer = SCENES[name], self.of(name, PEER).get(run["seed"])
        # A curriculum's returns are those of an easier game, and opponents need equal times.
        if scene.parameters or scene.unity_model:
            return None
        if run["trainer"] == PEER:
            return None if scene.score is None else Goal(scene.score, 0, scene.interval)
        if peer is None:
            return None
        # A further seed of the peer may yet raise the target, up to the best of these.
        best = max(best_score(each["curve"]) for each in self.of(name, PEER).values())
        score = best if scene.score is None else min(best, scene.score)
        return Goal(score, last_step(peer), scene.interval)

    def save(self) -> None:
        """A line for each run, which keeps the file short and its changes easy to merge."""
        self.runs.sort(key=lambda run: (run["scene"], run["trainer"], run["seed"]))
        head = f'"format_version": {FORMAT_VERSION}, "limit_seconds": {self.limit}'
        runs = ",\n".join(map(json.dumps, self.runs))
        partial = self.path.with_suffix(".partial")
        partial.write_text(f'{{{head}, "runs": [\n{runs}\n]}}\n', encoding="utf-8")
        partial.replace(self.path)


def last_step(run: Run) -> int:
    return run["curve"][-1]["step"]


def table(results: Results) -> str:
    """In Markdown, with the notes that it needs."""
    columns = "Reached it", "Thousand steps", "Seconds", "Ratio", "Final score"
    rows = [["Scene", "Target", "Trainer", *columns]]
    machines = {"{cpu} with {cores} cores".format(**run["machine"]) for run in results.runs}
    notes = [
        "Each figure is the median of the seeds, with their range. Steps and seconds are from "
        "launch to the target, and the ratio is their seconds divided by ours. A run had at most "
        f"{results.limit:,g} seconds, on {' or '.join(sorted(machines))}."
    ] * bool(machines)
    for name, scene in SCENES.items():
        runs = {trainer: list(results.of(name, trainer).values()) for trainer in TRAINERS}
        runs = {trainer: each for trainer, each in runs.items() if each}
        rows += _rows(scene, target := results.target(name), runs)
        # The peer's best may be mere luck, and then only the scene's score tells them apart.
        curves = [run["curve"] for each in runs.values() for run in each]
        is_lowered = scene.score not in (None, target)
        if is_lowered and any(first_to_reach(curve, scene.score) for curve in curves):
            rows += _rows(scene, scene.score, runs)
        for trainer, each in runs.items():
            notes += _matches(scene, trainer, each)
    marks = {
        "*": "\\* The best that the median seed of `mlagents-learn` reached. If the scene has a "
        "higher score of its own, and any run reached that, it gets two more rows.",
        "†": "† Some of these runs were stopped once they had stayed past the target, and ours "
        "only after as many steps as theirs.",
    }
    text = to_markdown(rows)
    notes += [note for mark, note in marks.items() if mark in text]
    return "\n\n".join([text, *notes])


def plot(
    runs: list[Run], targets: dict[str, float | None], path: Path, scale: str = "linear"
) -> None:
    """A panel for each scene that has a place in ``targets``."""
    from matplotlib.figure import Figure

    columns = min(len(targets), 3)
    rows = math.ceil(len(targets) / columns)
    figure = Figure(figsize=(1 + 3 * columns, 1 + 2.2 * rows), layout="constrained")
    legend = {}
    for number, (name, target) in enumerate(targets.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=ALL_SCENES[name].title, xscale=scale)
        for run in (run for run in runs if run["scene"] == name):
            seconds = [point["seconds"] for point in run["curve"]]
            scores = list(map(mean_score, run["curve"]))
            colour = "C1" if run["trainer"] == PEER else "C0"
            (legend[run["trainer"]],) = axes.plot(seconds, scores, colour, linewidth=1)
        if target is not None:
            legend["Target"] = axes.axhline(target, color="grey", linestyle=":")
        if scale == "linear":
            axes.set_xlim(left=0)
    figure.supxlabel("Seconds from launch")
    figure.supylabel("Score of the saved model")
    figure.legend(
        legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)


def write_page(results: Results, page: Path) -> None:
    """A scene that lacks seeds is only named, because one seed can differ from the next by more
    than the trainers do."""
    results = copy.copy(results)
    results.runs = [run for run in results.runs if results.is_finished(run["scene"])]
    if not results.runs:
        sys.exit(f"No scene in {results.path} has all its seeds yet.")
    missing = ", ".join(s.title for name, s in SCENES.items() if not results.is_finished(name))
    rest = f"**These scenes have not been raced in full:** {missing}.\n\n" * bool(missing)
    (page.parent / "images").mkdir(exist_ok=True)
    targets = {name: results.target(name) for name in SCENES if results.is_finished(name)}
    plot(results.runs, targets, page.parent / "images" / "race.png")
    picture = "![Each seed's score against seconds of training](images/race.png)"
    write_section(page, "race", f"{table(results)}\n\n{rest}{picture}")


def _rows(scene: Scene, target: float | None, trainers: dict[str, list[Run]]) -> list[list[str]]:
    rows, medians = [], {}
    for trainer, runs in trainers.items():
        points = [target is not None and first_to_reach(run["curve"], target) for run in runs]
        steps = [point["step"] / 1000 if point else math.inf for point in points]
        seconds = [point["seconds"] if point else math.inf for point in points]
        medians[trainer] = statistics.median(seconds)
        has_ratio = len(medians) == 2 and all(map(math.isfinite, medians.values()))
        is_early = any(run["ended"] == "early" for run in runs)
        cells = [
            scene.title,
            "" if target is None else f"{target:.3g}" + "\\*" * (target != scene.score),
            f"`{trainer}`",
            f"{sum(map(bool, points))} of {len(runs)}",
            spread(steps),
            spread(seconds),
            f"{medians[PEER] / medians[OURS]:.1f}" if has_ratio else "",
            spread([run["final"][0] for run in runs], 2) + "†" * is_early,
        ]
        rows.append(cells)
    return rows


def _matches(scene: Scene, trainer: str, runs: list[Run]) -> list[str]:
    opponents = {"unity": "Unity's model", "peer": f"the model of `{PEER}` with equal time"}
    sentences = []
    for key, opponent in opponents.items():
        if played := [run["matches"][key] for run in runs if key in run["matches"]]:
            wins, draws = (
                spread([100 * each[result] / sum(each.values()) for each in played])
                for result in ("wins", "draws")
            )
            sentences.append(
                f"In {scene.title} against {opponent}, `{trainer}` won {wins} and drew {draws} "
                "of 100 games."
            )
    return sentences
