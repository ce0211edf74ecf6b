"""Steps a second through Ray, with players that sleep to stand for simulation.

The trainer is on one node and every player on another. Both are network namespaces, so this needs
Linux, iproute2 and /dev/net/tun.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from comparisons.harness import make_build
from measuring import UNITY_RL, argument_parser, describe_machine

from unity_rl.storage.events import SECONDS_TAG, read_scalars

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))

from nodes import ADDRESS, HEAD, SECOND, Node  # noqa: E402

AGENTS, SLEEP, SECONDS = 4, 0.05, 12
ALGORITHMS = {
    "SAC": {"hidden_sizes": [64, 64], "batch_size": 128, "warmup": {"steps": 0}},
    "PPO": {"name": "ppo"},
}


def train(head: Node, algorithm: dict, players: int, steps: int, *options: object) -> dict:
    """The summary, with the rate over the last three quarters of the run."""
    config = {"algorithm": algorithm, "num_envs": players, "max_steps": steps, "log_interval": 1}
    Path("run.yaml").write_text(json.dumps(config | {"device": "cpu", "seed": 0}))
    build = make_build(Path.cwd(), [HERE.parent / "tests" / "fake_player.py"])
    flags = "--env", build, "--ray", ADDRESS, "--force", "--env-args", *options
    head.run(*UNITY_RL, "train", "run.yaml", *flags)
    points = read_scalars(Path("results/run/Fake"))[SECONDS_TAG]
    first = next(point for point in points if point.step >= steps / 4)
    rate = (points[-1].step - first.step) / (points[-1].value - first.value)
    return json.loads(Path("results/run/summary.json").read_text()) | {"rate": rate}


def measure(head: Node, delay: Path) -> None:
    def rate(algorithm: dict, players: int) -> float:
        steps = int(players * AGENTS * SECONDS / SLEEP)
        return train(head, algorithm, players, steps, "--agents", AGENTS, "--sleep", SLEEP)["rate"]

    print("| Algorithm | 1 player | 16 | Share of linear at 16 | Lost to 20 ms each way |")
    for name, algorithm in ALGORITHMS.items():
        delay.write_text("0")
        rates = [rate(algorithm, players) for players in (1, 16)]
        delay.write_text("0.02")
        shares = rates[1] / rates[0] / 16, 1 - rate(algorithm, 16) / rates[1]
        cells = [*(f"{each:,.0f}" for each in rates), *(f"{each:.0%}" for each in shares)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    delay.write_text("0")
    print("| Preset | Receiving and publishing (µs a step) | Learning | Steps a second at most |")
    for name, steps in (("sac", 15_000), ("ppo", 60_000)):
        options = "--agents", 20, "--observations", 33, "--actions", 4, "--sleep", 0.02
        summary = train(head, {"name": name}, 4, steps, *options)
        time, steps = summary["time"], summary["behaviors"]["Fake"]["steps"]
        costs = [1e6 * each / steps for each in (time["bridge"] + time["policy"], time["learning"])]
        print(f"| {name} | {costs[0]:.0f} | {costs[1]:.0f} | {1e6 / sum(costs):,.0f} |", flush=True)


def main() -> None:
    argument_parser(__doc__).parse_args()
    print(describe_machine())
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        Node() as head,
        Node(beside=head) as second,
    ):
        delay = Path(folder, "delay")
        delay.write_text("0")
        head.start(sys.executable, HERE / "programs" / "slow_link.py", delay).stdout.readline()
        head.run_outside_pids("ip", "link", "set", "far", "netns", second.pid)
        head.give_address("near", HEAD)
        second.give_address("far", SECOND)
        head.start_ray(HEAD, cpus=0)
        second.start_ray(SECOND, cpus=16)
        measure(head, delay)


if __name__ == "__main__":
    main()
