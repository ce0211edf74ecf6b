"""Print how closely the stand-in Reacher follows Unity's recording, ExpertReacher.demo.

The physics is chosen on the recording's first episode. The others are held out.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from measuring import argument_parser
from reacher_recording import Episode, hand_errors, read_episodes, replay

from unity_rl.envs.arms import Engine

HORIZONS = (1, 5, 12, 25)  # decisions
ALTERNATIVES = {
    "as shipped": Engine(),
    "no angular drag": Engine(angular_drag=0.0),
    "angular drag 0.1": Engine(angular_drag=0.1),
    "spin capped at 6.5": Engine(max_angular_speed=6.5),
    "spin capped at 7.5": Engine(max_angular_speed=7.5),
    "no spin cap": Engine(max_angular_speed=np.inf),
    "6 solver iterations": Engine(solver_iterations=6),
    "24 solver iterations": Engine(solver_iterations=24),
}
OBSERVATION_GROUPS = {
    "upper position": slice(0, 3),
    "upper rotation": slice(3, 7),
    "upper angular velocity": slice(7, 10),
    "upper velocity": slice(10, 13),
    "lower position": slice(13, 16),
    "lower rotation": slice(16, 20),
    "lower angular velocity": slice(20, 23),
    "lower velocity": slice(23, 26),
    "goal position": slice(26, 29),
}


def print_table(title: str, rows: Iterable[tuple[str, np.ndarray]]) -> None:
    print(f"\n{title:<44}{'median':>10}{'90%':>10}{'RMS':>10}")
    for name, errors in rows:
        figures = (*np.percentile(errors, (50, 90)), np.sqrt(np.mean(errors**2)))
        print(f"  {name:<42}" + "".join(f"{figure:>10.2g}" for figure in figures))


def print_alternatives(episodes: list[Episode]) -> None:
    comparisons = {name: replay(episodes, 1, engine) for name, engine in ALTERNATIVES.items()}
    comparisons["actions from the next record"] = replay(episodes, 1, action_shift=1)
    rows = [(name, hand_errors(value, 1)["stand-in"]) for name, value in comparisons.items()]
    print_table("First episode: hand error after 1 decision", rows)


def print_closeness(episodes: list[Episode]) -> None:
    for decisions in HORIZONS:
        errors = hand_errors(replay(episodes, decisions), decisions)
        print_table(f"Held out: hand error at decision {decisions}", errors.items())

    step = replay(episodes, 1)
    rows = []
    for name, columns in OBSERVATION_GROUPS.items():
        for label, guess in ((name, step.predicted), ("  if unchanged", step.start)):
            rows.append((label, np.linalg.norm((guess - step.recorded)[:, columns], axis=1)))
    print_table("Held out: observations after 1 decision", rows)

    recorded = step.recorded_reward
    partial = (recorded > 0.005) & (recorded < 0.035)
    equal = np.isclose(step.predicted_reward, recorded)
    print(f"\nHeld out: {equal.sum()} of {len(equal)} rewards are reproduced")
    print(f"  always guessing 0.04: {np.isclose(recorded, 0.04).sum()}")
    print(f"  while entering or leaving the goal: {equal[partial].sum()} of {partial.sum()}")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("demo", type=Path, help="path of ExpertReacher.demo")
    path = parser.parse_args().demo
    if not path.is_file():
        parser.error(f"{path} is not a file")
    episodes = read_episodes(path)
    if len(episodes) < 2 or episodes[0].observations.shape[1] != 33:
        parser.error(f"{path} is not a Reacher recording of two or more episodes")
    print_alternatives(episodes[:1])
    print_closeness(episodes[1:])


if __name__ == "__main__":
    main()
