"""Race mlagents-learn and unity-rl on Unity's scenes, each with Unity's own YAML file.

    python benchmarks/race.py --budget 120                  two hours of whatever is still missing
    python benchmarks/race.py hallway --trainers unity-rl   only these runs
    python benchmarks/race.py --report                      write the table and the plot

Each finished run goes into the results file at once, and is not run again. Keep the machine
otherwise idle. For Linux and macOS.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import math
import multiprocessing
import os
import platform
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import yaml
from comparisons import harness, race_scoring
from comparisons.configs import PUBLISHED
from comparisons.harness import ROOT, Peers
from comparisons.race_results import (
    ALL_SCENES,
    OURS,
    PEER,
    SCENES,
    TRAINERS,
    Goal,
    Results,
    Run,
    table,
    write_page,
)
from measuring import argument_parser

import unity_rl
from unity_rl.pools.opening import player_program
from unity_rl.runner.ranking import saved_policies
from unity_rl.settings.run import EnvSettings
from unity_rl.storage.events import GROUP_RETURN_TAG, RETURN_TAG, read_scalars

RESULTS = ROOT / "benchmarks" / "race.json"
LIMIT_SECONDS = 1800.0
EXIT_SECONDS = 600  # for a trainer to save and export, once it is told to stop
POLL_SECONDS = 10
BUSY_PERCENT = 50  # of one core
EVALUATION_SEED = 10_000  # and the next few, which no training uses
EXPORTED = "exported"  # in place of a step
AS_FOR_ANY_USER = "--set", "final_evaluation_seconds=null"  # which chooses the model to export


class Plan(NamedTuple):
    config: dict[str, Any]
    trainer: harness.Command
    player: list[Any]  # Python's arguments
    seconds: float


@dataclass
class Race:
    results: Results
    peers: Peers
    unity: Path
    models: Path  # those that were played, which a later target or opponent may need again
    stops_early: bool

    def run(self, name: str, trainer: str, seed: int) -> None:
        self._refuse_busy_machine(trainer)
        started = time.monotonic()
        run: Run = {"scene": name, "trainer": trainer, "seed": seed, "matches": {}}
        run |= {"machine": describe_machine(), "versions": self._versions(trainer)}
        shutil.rmtree(self._folder(run), ignore_errors=True)
        self._folder(run).mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=self.models) as scratch:
            self._train(run, Path(scratch))
        self._score(run)
        run["seconds_with_scoring"] = round(time.monotonic() - started)
        self.results.runs.append(run)
        self.results.save()

    def complete_scores(self, name: str) -> None:
        """Play what depends on the peer's runs, which set the target and give the opponents."""
        target, peers = self.results.target(name), self.results.of(name, PEER)
        for run in self.results.runs:
            if run["scene"] != name or not self._has_models(run):
                continue
            if target is not None:
                race_scoring.play_near(run["curve"], target, functools.partial(self._play, run))
            opponents = {}
            if unity_model := ALL_SCENES[name].unity_model:
                opponents["unity"] = self.unity / "onnx" / unity_model
                peer = peers.get(run["seed"])
                had_equal_time = peer and peer["ended"] == run["ended"] == "limit"
                if run["trainer"] == OURS and had_equal_time and self._has_models(peer):
                    opponents["peer"] = self._model(peer, EXPORTED)
            for key in opponents.keys() - run["matches"].keys():
                scores = self._evaluate(run, EXPORTED, 100, 0, opponents[key])
                run["matches"][key] = {each: scores[each] for each in ("wins", "draws", "losses")}
            self.results.save()

    def expected_seconds(self, name: str, trainer: str) -> float:
        earlier = [run["seconds_with_scoring"] for run in self.results.of(name, trainer).values()]
        return max(earlier, default=1.2 * self.results.limit)

    def config(self, name: str) -> dict[str, Any]:
        scene = ALL_SCENES[name]
        if scene.config:
            config = yaml.safe_load((self.unity / "configs_official" / scene.config).read_bytes())
        else:
            config = PUBLISHED[scene.title][0].for_mlagents(scene.title)
        if name not in SCENES:
            config["behaviors"] = dict(
                zip([scene.title], config["behaviors"].values(), strict=True)
            )
        for behavior in config["behaviors"].values():
            behavior |= {"checkpoint_interval": scene.interval, "keep_checkpoints": 100_000}
        return config

    def _refuse_busy_machine(self, trainer: str) -> None:
        if (busy := sum(psutil.cpu_percent(3, percpu=True))) > BUSY_PERCENT:
            sys.exit(f"Other programs take {busy:.0f}% of a core, which would spoil the times.")

    def _plan(self, run: Run, scratch: Path) -> Plan:
        name, seed, config = run["scene"], run["seed"], self.config(run["scene"])
        if run["trainer"] == PEER:
            trainer = harness.mlagents(self.peers.mlagents, config, seed)
        else:
            trainer = harness.ours(config, seed, *AS_FOR_ANY_USER)
        player = player_program(EnvSettings(env=f"standin:{name}"))[1:]
        return Plan(config, trainer, player, self.results.limit)

    def _score(self, run: Run) -> None:
        play, score = functools.partial(self._play, run), ALL_SCENES[run["scene"]].score
        play(run["curve"], 1)
        if score is not None:
            race_scoring.play_near(run["curve"], score, play)
        is_short = score is None or race_scoring.best_score(run["curve"]) < score
        if run["trainer"] == PEER and is_short:
            race_scoring.play_finalists(run["curve"], play)
        self._score_exported(run)

    def _score_exported(self, run: Run) -> None:
        run["final"] = brief(self._evaluate(run, EXPORTED, 100, len(race_scoring.EPISODES)))

    def _train(self, run: Run, scratch: Path) -> None:
        plan = self._plan(run, scratch)
        ((behavior, settings),) = plan.config["behaviors"].items()
        run["behavior"] = behavior
        # A scene's first launch compiles it, on nobody's time.
        unity_rl.inspect(f"standin:{run['scene']}")
        build = harness.make_build(scratch, plan.player)
        command = list(map(str, [*plan.trainer(build), "--run-id", "race"]))
        folder, log = scratch / "results" / "race" / behavior, self._folder(run) / "trainer.log"
        launched = time.time()
        with log.open("w") as output:
            process = psutil.Popen(
                command,
                stdout=output,
                stderr=subprocess.STDOUT,
                # A shell's background job ignores Ctrl+C, and would pass that on.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
            try:
                run["ended"] = self._wait(process, run, folder, launched + plan.seconds)
                run["seconds"] = round(time.time() - launched, 1)
                if process.poll() is None:
                    process.send_signal(signal.SIGINT)
                    with contextlib.suppress(psutil.TimeoutExpired):
                        process.wait(EXIT_SECONDS)
                has_failed = process.poll() != 0
            finally:
                harness.end(process)
        saved = {step: p for step, p in saved_policies(folder).items() if p.suffix == ".onnx"}
        exported = folder.with_name(f"{behavior}.onnx")
        if has_failed or not (saved and exported.exists()):
            raise unity_rl.RunError(f"It failed, or saved no model. Its output is in {log}.")
        run["curve"] = []
        for step in race_scoring.steps_to_play(saved, settings["checkpoint_interval"]):
            seconds = round(saved[step].stat().st_mtime - launched, 1)
            run["curve"].append({"step": step, "seconds": seconds, "scores": []})
            shutil.copy(saved[step], self._model(run, step))
        shutil.copy(exported, self._model(run, EXPORTED))

    def _early_goal(self, run: Run) -> Goal | None:
        return self.results.early_goal(run) if self.stops_early else None

    def _wait(self, process: psutil.Popen, run: Run, folder: Path, deadline: float) -> str:
        """Returns why the run ends."""
        scene, goal = ALL_SCENES[run["scene"]], self._early_goal(run)
        tag = GROUP_RETURN_TAG if scene.group_size > 1 else RETURN_TAG
        while (left := deadline - time.time()) > 0:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(min(left, POLL_SECONDS))
                return "max_steps"
            if goal and (returns := read_scalars(folder).get(tag)):
                is_past = race_scoring.is_safely_past(returns, goal.score, goal.interval)
                if is_past and returns[-1][0] >= goal.steps:
                    return "early"
        return "limit"

    def _play(self, run: Run, points: race_scoring.Curve, count: int) -> None:
        """Scoring is not timed, so it takes every core."""
        missing = [(point, n) for point in points for n in range(len(point["scores"]), count)]
        jobs = [(run, point["step"], race_scoring.EPISODES[n], n) for point, n in missing]
        played = _scorers().map(self._evaluate, *zip(*jobs, strict=True))
        for (point, _), scores in zip(missing, played, strict=True):
            point["scores"].append(brief(scores))

    def _evaluate(
        self, run: Run, step: int | str, episodes: int, number: int, opponent: Path | None = None
    ) -> dict[str, Any]:
        scene = ALL_SCENES[run["scene"]]
        result = unity_rl.evaluate(
            self._model(run, step),
            env=f"standin:{run['scene']}",
            env_args=["--agents", str(episodes)] * scene.takes_agents,
            episodes=episodes * scene.group_size,
            seed=EVALUATION_SEED + 10 * run["seed"] + number,
            opponent=opponent,
            overrides={f"environment_parameters.{key}": value for key, value in scene.parameters},
        )
        if not result["complete"]:  # eval takes Ctrl+C as a request for the score so far
            raise KeyboardInterrupt
        (scores,) = result["behaviors"].values()
        return scores

    def _folder(self, run: Run) -> Path:
        name = "{scene}-{trainer}-{seed}".format(**run)
        return self.models / f"{name}-{self.results.limit:g}s"

    def _model(self, run: Run, step: int | str) -> Path:
        return self._folder(run) / f"{run['behavior']}-{step}.onnx"

    def _has_models(self, run: Run) -> bool:
        steps = [EXPORTED, *(point["step"] for point in run["curve"])]
        return all(self._model(run, step).exists() for step in steps)

    def _versions(self, trainer: str) -> dict[str, str]:
        """The commit is that of the scenes and of eval, so it matters to the peer's runs too."""
        commit = _output("git", "-C", ROOT, "rev-parse", "--short", "HEAD")
        changes = _output("git", "-C", ROOT, "status", "--porcelain", "unity_rl", "envs")
        versions = {OURS: unity_rl.__version__, "commit": commit + "+changes" * bool(changes)}
        versions["onnxruntime"] = importlib.metadata.version("onnxruntime")
        is_peer = trainer.startswith(PEER)
        python = self.peers.mlagents if is_peer else sys.executable
        program = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]))"
        for package in ("torch", "numpy", *["mlagents"] * is_peer):
            versions[package] = _output(python, "-c", program, package)
        return versions | {"python": _output(python, "--version").split()[-1]}


def describe_machine() -> dict[str, Any]:
    """With the seconds that two fixed jobs take, by which runs of different days are compared."""
    cpu, family = platform.processor(), None
    with contextlib.suppress(OSError, IndexError):
        text = Path("/proc/cpuinfo").read_text()
        cpu, family = (re.findall(rf"{key}\s*: (.*)", text)[0] for key in ("model name", "family"))
    matrix = np.ones((256, 256), np.float32)
    jobs = {
        "python_seconds": lambda: sum(each * each for each in range(2_000_000)),
        "matrix_seconds": lambda: [(matrix @ matrix).shape for _ in range(300)],
    }
    return {"cpu": cpu, "family": family, "cores": os.cpu_count(), "system": platform.system()} | {
        name: round(statistics.median(timeit.repeat(job, number=1, repeat=5)), 4)
        for name, job in jobs.items()
    }


def brief(scores: dict[str, Any]) -> list[float]:
    return [round(scores["score"], 4), round(scores["error"], 4), scores["episodes"]]


@functools.cache
def _scorers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True).strip()


def race_parser(docstring: str, scenes: Collection[str], results: Path) -> argparse.ArgumentParser:
    """With the arguments that both races take."""

    def scene(name: str) -> str:
        if name.lower() not in scenes:
            raise argparse.ArgumentTypeError(f"there is no scene {name}")
        return name.lower()

    parser = argument_parser(docstring)
    add = parser.add_argument
    add("scenes", nargs="*", type=scene, help=f"of {', '.join(scenes)} (default: all)")
    add("--forget", action="store_true", help="first drop the results of the chosen runs")
    add("--results", type=Path, default=results, help=f"default: benchmarks/{results.name}")
    add("--peers", type=Path, default=ROOT / ".peers", help="default: .peers")
    add(
        "--unity",
        type=Path,
        default=ROOT.parent / "shared" / "unity",
        help="the folder with Unity's configs_official and onnx (default: ../shared/unity)",
    )
    return parser


def parse_checked(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if not (arguments.report or (arguments.unity / "configs_official").is_dir()):
        parser.error(f"{arguments.unity} has no configs_official. Give its folder with --unity.")
    return arguments


def places(arguments: argparse.Namespace) -> tuple[Peers, Path, Path]:
    """A ``Race``'s peers, its folder of Unity's files, and its folder of models."""
    peers = arguments.peers.absolute()
    return Peers(peers), arguments.unity.absolute(), peers / "race-models" / arguments.results.stem


def run_until_stopped(main: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the trainer is ended too
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped. The runs that had finished are kept.")


def parse_arguments() -> argparse.Namespace:
    parser = race_parser(__doc__, SCENES, RESULTS)
    add = parser.add_argument
    add("--trainers", nargs="+", choices=TRAINERS, help="default: both")
    add("--seeds", nargs="+", type=int, help="default: 0 to 4, or 0 to 2 for a long scene")
    add(
        "--budget",
        type=float,
        default=math.inf,
        metavar="MINUTES",
        help="start no run that is likely to end later",
    )
    add("--stop-early", action="store_true", help="stop a run that is safely past the score")
    add("--limit", type=float, metavar="SECONDS", help="for a new results file (default: 1800)")
    add(
        "--report",
        nargs="?",
        type=Path,
        const=ROOT / "docs" / "performance.md",
        metavar="PAGE",
        help="run nothing, and write the table and the plot (default: docs/performance.md)",
    )
    arguments = parse_checked(parser)
    if arguments.forget and not arguments.trainers:
        parser.error("--forget needs --trainers, so that the peer's runs are not lost by mistake")
    if arguments.limit and arguments.results.resolve() == RESULTS:
        parser.error("a trial with another --limit needs its own --results")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    results = Results(arguments.results, arguments.limit or LIMIT_SECONDS)
    if arguments.limit not in (None, results.limit):
        sys.exit(f"The runs in {results.path} had {results.limit:g} s. Give another --results.")
    if arguments.report:
        write_page(results, arguments.report)
        return print(table(results))

    race = Race(results, *places(arguments), arguments.stop_early)
    names = arguments.scenes or list(SCENES)
    # Seed by seed, so that a part of the race already covers every scene, with both trainers.
    chosen = [
        (name, trainer, seed)
        for seed in arguments.seeds or range(max(scene.seeds for scene in SCENES.values()))
        for name in names
        for trainer in arguments.trainers or TRAINERS
        if arguments.seeds or seed < SCENES[name].seeds
    ]
    if arguments.forget:
        forget(results, chosen)
    deadline = time.monotonic() + 60 * arguments.budget
    failures = 0
    for name in names:  # in case the last launch was stopped in the middle of this
        race.complete_scores(name)
    for name, trainer, seed in chosen:
        is_too_long = time.monotonic() + race.expected_seconds(name, trainer) > deadline
        if seed in results.of(name, trainer) or is_too_long:
            continue
        print(f"{time.strftime('%H:%M')} {name}, {trainer}, seed {seed}", flush=True)
        try:
            race.run(name, trainer, seed)
            race.complete_scores(name)
        except unity_rl.UnityRLError as error:
            failures += 1
            print(error, flush=True)
    missing = sum(seed not in results.of(name, trainer) for name, trainer, seed in chosen)
    print(f"\n{table(results)}\n\n{missing} of the {len(chosen)} chosen runs are still to be done.")
    sys.exit(bool(failures))


def forget(results: Results, chosen: list[tuple[str, str, int]]) -> None:
    results.runs = [r for r in results.runs if (r["scene"], r["trainer"], r["seed"]) not in chosen]
    for run in results.runs:
        if (run["scene"], PEER, run["seed"]) in chosen:
            run["matches"].pop("peer", None)
    results.save()


if __name__ == "__main__":
    run_until_stopped(main)
