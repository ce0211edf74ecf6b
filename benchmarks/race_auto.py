"""Race the auto preset against the runs of mlagents-learn that race.py has made.

    python benchmarks/race_auto.py --budget 120       two hours of whatever is still missing
    python benchmarks/race_auto.py hallway --forget   this scene again, after a change
    python benchmarks/race_auto.py --report           write the tables and the plot

Make a scene's pace run and its timed runs on one machine, and keep that otherwise idle. For Linux
and macOS.
"""

import argparse
import functools
import math
import time
from dataclasses import dataclass
from pathlib import Path

import race
from comparisons import harness, race_scoring
from comparisons.auto_results import AUTO, BUDGETS, HELD, HELD_RATE, PACE, SEEDS, Comparison
from comparisons.harness import PROGRAMS, ROOT
from comparisons.race_results import ALL_SCENES, CAMERA_SCENES, PEER, Goal, Results, Run, last_step

PACE_SECONDS = 40  # at least, in the recorded run
CAMERA_SECONDS = 120  # for the peer


@dataclass
class AutoRace(race.Race):
    comparison: Comparison

    def _refuse_busy_machine(self, trainer: str) -> None:
        if trainer != HELD:  # of which only the steps count
            super()._refuse_busy_machine(trainer)

    def _plan(self, run: Run, scratch: Path) -> race.Plan:
        name, trainer, seed = run["scene"], run["trainer"], run["seed"]
        plan, budget = super()._plan(run, scratch), BUDGETS[name]
        (settings,) = plan.config["behaviors"].values()
        if trainer == PEER:
            return plan._replace(seconds=CAMERA_SECONDS)
        if trainer == PACE:
            curve = self.comparison.recorded.of(name, PEER)[0]["curve"]
            step = next(point["step"] for point in curve if point["seconds"] >= PACE_SECONDS)
            interval = settings["checkpoint_interval"]
            settings["max_steps"] = round(step / interval) * interval
            return plan._replace(trainer=harness.mlagents(self.peers.mlagents, plan.config, seed))
        settings["checkpoint_interval"] = budget.interval
        if trainer == AUTO:
            command = harness.ours(plan.config, seed, "--preset", "auto", *race.AS_FOR_ANY_USER)
            return plan._replace(trainer=command, seconds=budget.seconds)
        settings |= {"checkpoint_interval": budget.interval // 2, "summary_freq": budget.interval}
        return plan._replace(
            trainer=harness.ours(plan.config, seed, "--preset", "auto"),
            player=[PROGRAMS / "held_player.py", HELD_RATE, scratch / "steps", plan.player[-1]],
            seconds=budget.held_seconds,
        )

    def _early_goal(self, run: Run) -> Goal | None:
        name, scene = run["scene"], ALL_SCENES[run["scene"]]
        if run["trainer"] != HELD or scene.parameters or scene.unity_model:
            return None
        return Goal(max(self.comparison.targets(name)), 0, BUDGETS[name].interval)

    def _train(self, run: Run, scratch: Path) -> None:
        super()._train(run, scratch)
        if run["trainer"] == HELD:
            run["random_steps"] = int((scratch / "steps").read_text()) - last_step(run)

    def _score(self, run: Run) -> None:
        if run["trainer"] == PACE:
            return
        play, targets = functools.partial(self._play, run), self.comparison.targets(run["scene"])
        run["curve"] = race_scoring.play_until(run["curve"], targets, play)
        if run["trainer"] != HELD:
            self._score_exported(run)


def parse_arguments() -> argparse.Namespace:
    parser = race.race_parser(__doc__, BUDGETS, race.RESULTS.with_name("race_auto.json"))
    add = parser.add_argument
    add("--trainers", nargs="+", choices=(PACE, PEER, AUTO, HELD), help="default: all")
    add("--seeds", nargs="+", type=int, default=range(SEEDS), help="default: 0 to 4")
    add("--budget", type=float, default=math.inf, metavar="MINUTES", help="start no run after it")
    add("--report", action="store_true", help="run nothing, and write docs/performance.md")
    return race.parse_checked(parser)


def runs_of(name: str, seeds: list[int]) -> list[tuple[str, str, int]]:
    peer = [(PEER, seed) for seed in seeds] if name in CAMERA_SCENES else [(PACE, 0)]
    ours = [(trainer, seed) for trainer in (AUTO, HELD) for seed in seeds]
    return [(name, *run) for run in peer + ours if run[0] != HELD or BUDGETS[name].held_seconds]


def main() -> None:
    arguments = parse_arguments()
    results = Results(arguments.results, race.LIMIT_SECONDS)
    comparison = Comparison(results, Results(race.RESULTS, race.LIMIT_SECONDS))
    if arguments.report:
        comparison.write_page(ROOT / "docs" / "performance.md")
        return print(comparison.times(), comparison.steps(), sep="\n\n")

    chosen = [run for name in arguments.scenes or BUDGETS for run in runs_of(name, arguments.seeds)]
    chosen = [run for run in chosen if run[1] in (arguments.trainers or run[1:2])]
    if arguments.forget:
        race.forget(results, chosen)
    runner = AutoRace(results, *race.places(arguments), False, comparison)
    deadline = time.monotonic() + 60 * arguments.budget
    for name, trainer, seed in chosen:
        if seed not in results.of(name, trainer) and time.monotonic() < deadline:
            print(f"{time.strftime('%H:%M')} {name}, {trainer}, seed {seed}", flush=True)
            runner.run(name, trainer, seed)


if __name__ == "__main__":
    race.run_until_stopped(main)
