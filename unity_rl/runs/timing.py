"""Where a run's time went, and which setting would help."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from unity_rl.settings.algorithms import OffPolicySettings
from unity_rl.settings.run import RunSettings

_ALWAYS_SHOWN = ("players", "bridge", "policy", "learning")
_ADVICE_UNDER_RAY = {
    "players": "raise --num-envs, and add nodes for them",
    "bridge": "raise ray.batch_exchanges or ray.players_per_actor",
    "policy": "raise ray.batch_exchanges or ray.players_per_actor",
}


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys((*_ALWAYS_SHOWN, "saving", "evaluation"), 0.0)

    def add(self, seconds: Mapping[str, float]) -> None:
        for part, duration in seconds.items():
            self.seconds[part] += duration

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[part] += time.perf_counter() - started


def describe_time(
    seconds: Mapping[str, float], settings: RunSettings, uses_ray: bool = False
) -> str:
    total = sum(seconds.values())
    shares = [
        f"{part} {duration / total:.0%}"
        for part, duration in seconds.items()
        if part in _ALWAYS_SHOWN or duration >= 0.01 * total
    ]
    largest = max(seconds, key=seconds.__getitem__)
    advice = _advice(largest, settings)
    if uses_ray and largest in _ADVICE_UNDER_RAY:
        advice = _ADVICE_UNDER_RAY[largest]
    return f"Time: {', '.join(shares)}. To go faster, {advice}."


def _advice(part: str, settings: RunSettings) -> str:
    if part == "learning":
        if isinstance(settings.algorithm, OffPolicySettings):
            return "raise algorithm.steps_per_update or lower algorithm.hidden_sizes"
        return "lower algorithm.actor_epochs and critic_epochs, or algorithm.hidden_sizes"
    if (
        part == "players"
        and settings.kind != "gym"
        and settings.worker_count > 1
        and settings.lockstep
    ):
        return "set lockstep to false, or raise --num-envs while cores are free"
    if part == "players":
        return {
            "build": "raise --num-envs while cores are free, or engine.time_scale",
            "standin": "raise --num-envs while cores are free",
            "editor": "train a build with --num-envs, or raise engine.time_scale",
            "gym": "speed up the environment's step, which runs in the trainer's process",
        }[settings.kind]
    more_agents = "raise --num-envs" if settings.kind == "gym" else "put more agents in the scene"
    return {
        "bridge": f"{more_agents}, or make the observations smaller",
        "policy": f"{more_agents}, or lower algorithm.hidden_sizes",
        "saving": "raise checkpoint_interval and log_interval, or set save_replay to false",
        "evaluation": "raise evaluation.interval or lower evaluation.episodes",
    }[part]
