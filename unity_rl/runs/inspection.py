"""Finding out what an environment, or a recording of one, observes and does."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from unity_rl.experience.idle import IdlePolicy
from unity_rl.runs.visiting import visit
from unity_rl.settings.run import EnvSettings

# Long enough for behaviours with slow decision periods to show themselves.
_EXCHANGES = 50


def describe_recording(path: Path) -> dict[str, Any]:
    from unity_rl.bridge.demonstrations import read_demonstration

    recording = read_demonstration(path)
    totals = {
        "steps": len(recording.steps),
        "episodes": int(recording.steps.ended.sum()),
        "total_reward": float(recording.steps.rewards.sum(dtype=float)),
    }
    return {"behaviors": {recording.behavior: totals | recording.spec.to_dict()}}


def run_inspection(settings: EnvSettings) -> dict[str, Any]:
    live: dict[str, set[int]] = defaultdict(set)
    most_agents: dict[str, int] = defaultdict(int)
    with visit(settings, needs_pictures=False) as (pool, check_stop):
        pool.reset()
        exchanges = 0
        while exchanges < _EXCHANGES:
            actions = {}
            for name, steps in pool.recv().items():
                forbidden = steps.forbidden[~steps.ended]
                actions[name] = IdlePolicy(pool.specs[name]).act((), forbidden, explore=False)
                live[name] -= set(steps.keys[steps.ended].tolist())
                live[name] |= set(steps.keys[~steps.ended].tolist())
                most_agents[name] = max(most_agents[name], len(live[name]))
            pool.send(actions)
            exchanges += any(most_agents.values())
            check_stop()
        return {
            "behaviors": {
                name: {"agents": most_agents[name]} | spec.to_dict()
                for name, spec in pool.specs.items()
            }
        }
