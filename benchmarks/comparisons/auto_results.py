"""What the race of the auto preset allows each scene, and the tables that are made of its runs."""

import copy
import math
import statistics
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from measuring import spread, to_markdown, write_section

from comparisons.race_results import ALL_SCENES, CAMERA_SCENES, PEER, SCENES, Results, Run, plot
from comparisons.race_scoring import first_to_reach

AUTO, HELD, PACE = "auto", "auto-held", f"{PEER}-pace"
HELD_RATE = 1000  # steps a second
SEEDS = 5
HELD_OUT = ("foodcollector", "dungeonescape")  # never trained on while auto's rules were chosen
# The peer's best is so near to random play that reaching it can be luck. The mean leaves them out.
NEAR_RANDOM = ("sorter", "pushblockcollab", "soccertwos")


class Budget(NamedTuple):
    """A run is stopped as by Ctrl+C, so auto knows nothing of these."""

    seconds: float
    held_seconds: float  # or 0 for no such runs
    interval: int  # steps between saves


BUDGETS = {
    "3dball": Budget(15, 15, 2000),
    "gridworld": Budget(60, 120, 2000),
    "gridworldcolab": Budget(60, 120, 2000),
    "pushblock": Budget(45, 120, 10_000),
    "reacher": Budget(60, 120, 10_000),
    "hallway": Budget(80, 150, 10_000),
    "sorter": Budget(120, 0, 20_000),
    "pyramids": Budget(180, 400, 30_000),
    "pushblockcollab": Budget(150, 0, 20_000),
    "soccertwos": Budget(100, 0, 20_000),
    "foodcollector": Budget(400, 300, 20_000),
    "dungeonescape": Budget(400, 300, 20_000),
    "overhead": Budget(40, 0, 1000),
    "firstperson": Budget(40, 0, 1000),
    "pellets": Budget(40, 0, 1000),
}


class Row(NamedTuple):
    """Each seed's seconds or steps to one target, which are infinite if it never got there."""

    scene: str
    target: float
    theirs: list[float]
    ours: list[float]
    their_limit: float  # the median of what their runs had

    @property
    def ratio(self) -> float:
        """If their median seed never got there, the true ratio is larger. If ours, this is 0."""
        theirs = statistics.median(self.theirs)
        return (self.their_limit if math.isinf(theirs) else theirs) / statistics.median(self.ours)

    def cells(self) -> list[str]:
        scene = ALL_SCENES[self.scene]
        is_bound = math.isinf(statistics.median(self.theirs))
        return [
            scene.title + "‡" * (self.scene in HELD_OUT) + "§" * (self.scene in NEAR_RANDOM),
            f"{self.target:.3g}" + "\\*" * (self.target != scene.score),
            spread(self.theirs),
            spread(self.ours),
            "Over " * is_bound + f"{self.ratio:.1f}" if self.ratio else "",
        ]


@dataclass
class Comparison:
    results: Results
    recorded: Results  # the peer's whole runs, which take a day

    def targets(self, name: str) -> list[float]:
        """The race's, and then the scene's own score if the peer fell short of that."""
        score = ALL_SCENES[name].score
        target = self.recorded.target(name) if name in SCENES else score
        return [each for each in dict.fromkeys([target, score]) if each is not None]

    def peer_runs(self, name: str) -> list[Run]:
        """A recorded run's seconds are scaled to the machine of our runs, by the time to the last
        save of the pace run."""
        if name in CAMERA_SCENES:
            return list(self.results.of(name, PEER).values())
        runs = copy.deepcopy(list(self.recorded.of(name, PEER).values()))
        paced = self.results.of(name, PACE)[0]["curve"][-1]
        for run in runs:
            same = min(run["curve"], key=lambda point: abs(point["step"] - paced["step"]))
            factor = (paced["seconds"] / paced["step"]) / (same["seconds"] / same["step"])
            for point in run["curve"]:
                point["seconds"] *= factor
        return runs

    def finished(self, trainer: str) -> list[str]:
        return [name for name in BUDGETS if len(self.results.of(name, trainer)) >= SEEDS]

    def times(self) -> str:
        columns = "Their seconds", "Our seconds", "Ratio", "Their final score", "Ours", "After"
        table, counted, unscaled = [["Scene", "Target", *columns]], [], []
        for name in self.finished(AUTO):
            theirs, ours = self.peer_runs(name), list(self.results.of(name, AUTO).values())
            finals = [spread([run["final"][0] for run in runs], 2) for runs in (theirs, ours)]
            finals.append(f"{BUDGETS[name].seconds:g} s")
            rows = self._rows(name, theirs, ours, "seconds")
            for row in rows:
                table.append(row.cells() + finals)
                finals = [""] * len(finals)
            if name in SCENES:
                counted.append(rows)
                recorded = list(self.recorded.of(name, PEER).values())
                unscaled.append(self._rows(name, recorded, ours, "seconds"))
        summary = _summary(counted)
        if mean := _mean(_ratios(unscaled), NEAR_RANDOM):
            summary += f" With their seconds as recorded, unscaled, the first mean is {mean:.1f}."
        return f"{to_markdown(table)}\n\n{summary}"

    def steps(self) -> str:
        table, counted = [["Scene", "Target", "Their thousand steps", "Ours", "Ratio"]], []
        for name in self.finished(HELD):
            theirs, ours = (
                list(results.of(name, trainer).values())
                for results, trainer in ((self.recorded, PEER), (self.results, HELD))
            )
            counted.append(self._rows(name, theirs, ours, "step"))
            table += (row.cells() for row in counted[-1])
        return f"{to_markdown(table)}\n\n{_summary(counted)}"

    def write_page(self, page: Path) -> None:
        if names := self.finished(AUTO):
            runs = [
                r for n in names for r in (*self.peer_runs(n), *self.results.of(n, AUTO).values())
            ]
            targets = {name: self.targets(name)[-1] for name in names}
            plot(runs, targets, page.parent / "images" / "race-auto.png", "log")
            picture = "![Each seed's score against seconds from launch](images/race-auto.png)"
            write_section(page, "auto", f"{self.times()}\n\n{picture}")
        if self.finished(HELD):
            write_section(page, "auto-held", self.steps())

    def _rows(self, name: str, theirs: list[Run], ours: list[Run], unit: str) -> list[Row]:
        """The scene's own score has a row only if our median seed reached it."""

        def cost(run: Run, point: dict[str, float] | None) -> float:
            if point is None:
                return math.inf
            is_steps = unit == "step"
            return (point[unit] + run.get("random_steps", 0)) / 1000 if is_steps else point[unit]

        limit = statistics.median(cost(run, run["curve"][-1]) for run in theirs)
        rows = []
        for target in self.targets(name):
            costs = (
                [cost(r, first_to_reach(r["curve"], target)) for r in x] for x in (theirs, ours)
            )
            rows.append(Row(name, target, *costs, limit))
        return rows[:1] + [row for row in rows[1:] if row.ratio]


def _ratios(scenes: list[list[Row]]) -> dict[str, float]:
    """A scene with two rows counts with the lower ratio, since a low target may be met by luck."""
    return {rows[0].scene: min(row.ratio for row in rows) for rows in scenes}


def _mean(ratios: dict[str, float], without: Collection[str] = ()) -> float | None:
    counted = [ratio for name, ratio in ratios.items() if ratio and name not in without]
    return statistics.geometric_mean(counted) if counted else None


def _summary(scenes: list[list[Row]]) -> str:
    ratios, sentences = _ratios(scenes), []
    if counted := {name: r for name, r in ratios.items() if r and name not in NEAR_RANDOM}:
        sentences.append(
            f"**The geometric mean of the ratios is {_mean(counted):.1f}** over {len(counted)} of "
            f"Unity's scenes, and the lowest is {min(counted.values()):.1f}."
        )
    if mean := _mean(counted, counted.keys() - HELD_OUT):
        sentences.append(f"It is {mean:.1f} over those that were left out of tuning (‡).")
    if any(map(ratios.get, NEAR_RANDOM)):
        sentences.append(f"Counting the scenes marked § as well, it is {_mean(ratios):.1f}.")
    if missed := [SCENES[name].title for name, ratio in ratios.items() if not ratio]:
        sentences.append(f"No mean counts {', '.join(missed)}, where `auto` missed the target.")
    return " ".join(sentences)
