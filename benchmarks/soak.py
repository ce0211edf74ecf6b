"""Kill a run's trainer, then kill and freeze its players, and check that nothing is lost.

    python benchmarks/soak.py

It exits 1 at the first thing that is wrong. For Linux and macOS.
"""

import contextlib
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from measuring import UNITY_RL, argument_parser, describe_machine

AGENTS = 50
REPLAY_SIZE = 100_000
CHECKPOINT_INTERVAL = 10_000
ALLOWED_GROWTH = 0.05
SETTINGS = {
    "algorithm.steps_per_update": 400,
    "algorithm.replay_size": REPLAY_SIZE,
    "checkpoint_interval": CHECKPOINT_INTERVAL,
    "max_restarts": 1000,
}


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"Failed: {problem}")


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Soak:
    def __init__(self, results: Path, players: int) -> None:
        self.run = results / "soak"
        self.trainer: psutil.Popen | None = None
        self._log = results / "trainer.log"
        self._started: set[psutil.Process] = set()
        self._command = [
            *(*UNITY_RL, "train", "sac", "--env", "standin:3dball", "--num-envs", players),
            *("--results-dir", results, "--run-id", self.run.name, "--max-steps", "1e12"),
            *("--timeout-wait", 5),
            *(word for key, value in SETTINGS.items() for word in ("--set", f"{key}={value}")),
        ]

    def saved_steps(self) -> int:
        names = (path.name for path in self.run.glob("*/checkpoint-*.pt"))
        return max((int(re.findall(r"\d+", name)[0]) for name in names), default=0)

    def is_saving(self) -> bool:
        return any(self.run.glob("*/checkpoint-*.partial"))

    def players(self) -> list[psutil.Process]:
        found = []
        for child in self.trainer.children():
            self._started.add(child)
            with contextlib.suppress(psutil.Error):
                found += [child] * ("--mlagents-port" in child.cmdline())
        return found

    def wait_until(self, condition: Callable[[], object], pause: float = 0.05) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if self.trainer.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"Failed: the trainer ended or hung.\n{self._log.read_text()[-3000:]}")
            time.sleep(pause)

    def launch(self) -> None:
        """Start or resume, and wait until it has saved again."""
        saved = self.saved_steps()
        command = [*self._command, *["--resume"] * bool(saved), "--env-args", "--agents", AGENTS]
        with self._log.open("w") as log:
            self.trainer = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        self.wait_until(lambda: self.saved_steps() > saved)
        said = self._log.read_text()
        require(not saved or f"from checkpoint-{saved}_" in said, f"it did not resume:\n{said}")
        require("warning" not in said, f"something was damaged:\n{said}")

    def end(self, how: Callable[[psutil.Popen], None]) -> int:
        how(self.trainer)
        status = self.trainer.wait(60)
        deadline = time.monotonic() + 10
        while left := list(filter(is_alive, self._started)):
            require(time.monotonic() < deadline, f"these outlived the trainer: {left}")
            time.sleep(0.05)
        return status


def kill_the_trainer(soak: Soak, times: int) -> None:
    during_saves = 0
    for kill in range(times):
        soak.launch()
        soak.players()
        if kill % 2:
            time.sleep(random.uniform(0, 1))
        while not kill % 2:  # hold it still to see whether it is really in the middle of a save
            soak.wait_until(soak.is_saving, pause=0.0005)
            soak.trainer.suspend()
            soak.wait_until(lambda: soak.trainer.status() == psutil.STATUS_STOPPED, pause=0.001)
            if soak.is_saving():
                break
            soak.trainer.resume()
        soak.end(psutil.Popen.kill)
        during_saves += soak.is_saving()
    print(f"{times} SIGKILLs of the trainer, {during_saves} of them during a save.")


def fail_the_players(soak: Soak, faults: int, steps: int) -> None:
    soak.launch()
    first_step, memory = soak.saved_steps(), {}

    def steps_taken() -> int:
        taken = soak.saved_steps() - first_step
        if taken > 2 * REPLAY_SIZE:  # until replay is full, it is meant to grow
            # Without mapped libraries, whose pages the system may drop, and so hide a leak.
            usage = soak.trainer.memory_info()
            memory[taken] = (usage.rss - getattr(usage, "shared", 0)) / 1e6
        return taken

    for fault in range(faults):
        soak.wait_until(
            lambda fault=fault: steps_taken() >= steps * fault / faults and soak.players()
        )
        player = random.choice(soak.players())
        (player.suspend if fault % 2 else player.kill)()
        soak.wait_until(lambda player=player: not player.is_running())
    while steps_taken() < steps:
        soak.wait_until(lambda taken=steps_taken(): steps_taken() > taken)  # noqa: B008
    soak.players()
    require(soak.end(psutil.Popen.terminate) == 0, "SIGTERM did not end the run with status 0")

    summary = json.loads((soak.run / "summary.json").read_text())
    require(summary["restarts"] == faults, f"{faults} faults gave {summary['restarts']} restarts")
    require(summary["models"], "nothing was exported")
    print(
        f"{faults - faults // 2} kills and {faults // 2} freezes of players, all restarted, in "
        f"{soak.saved_steps() - first_step:,} steps of one trainer. No process was left."
    )
    if quarter := len(memory) // 4:
        sizes = list(memory.values())
        early, late = statistics.median(sizes[:quarter]), statistics.median(sizes[-quarter:])
        print(f"The trainer's memory: {early:.0f} MB in the first quarter, {late:.0f} in the last.")
        require(late < early * (1 + ALLOWED_GROWTH), "memory grew")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--players", type=int, default=4)
    parser.add_argument("--player-faults", type=int, default=100)
    parser.add_argument("--trainer-kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2_000_000, help="of the last trainer")
    arguments = parser.parse_args()
    random.seed(0)
    print(describe_machine())
    with tempfile.TemporaryDirectory() as results:
        soak = Soak(Path(results), arguments.players)
        try:
            kill_the_trainer(soak, arguments.trainer_kills)
            fail_the_players(soak, arguments.player_faults, arguments.steps)
        finally:
            if soak.trainer and soak.trainer.poll() is None:
                soak.trainer.kill()


if __name__ == "__main__":
    main()
