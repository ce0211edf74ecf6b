"""Finding out what an environment, a recording of one, or a model observes and does."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from unity_rl.errors import InputError
from unity_rl.rollout.exploration import IdlePolicy
from unity_rl.runner.context import open_env
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Spec
from unity_rl.unity.demonstrations import find_recordings, read_demonstration

# Long enough for behaviours with slow decision periods to show themselves.
_EXCHANGES = 50


def describe_model(path: Path) -> dict[str, Any]:
    from unity_rl.onnx_export.runtime import OnnxModel

    return {"model": {"path": str(path)} | OnnxModel(path).describe()}


def describe_recording(path: Path) -> dict[str, Any]:
    """A folder's files are summed by behaviour."""
    totals: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(int))
    specs: dict[str, tuple[Path, Spec]] = {}
    for file in find_recordings(path):
        recording = read_demonstration(file)
        first, spec = specs.setdefault(recording.behavior, (file, recording.spec))
        if not spec.fits(recording.spec):
            raise InputError(
                f"{first} has {spec}, but {file}, of the same behaviour, has {recording.spec}. "
                "Keep them in separate folders."
            )
        own, steps = totals[recording.behavior], recording.steps
        own["steps"] += len(steps)
        own["episodes"] += int(steps.ended.sum())
        own["total_reward"] += float(steps.rewards.sum(dtype=float))
    return {"behaviors": {n: {**totals[n], **spec.to_dict()} for n, (_, spec) in specs.items()}}


def run_inspection(settings: EnvSettings) -> dict[str, Any]:
    live: dict[str, set[int]] = defaultdict(set)
    most_agents: dict[str, int] = defaultdict(int)
    with open_env(settings, needs_pictures=False) as (pool, check_stop):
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
