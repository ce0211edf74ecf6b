"""Finding out what an environment, a recording of one, or a model observes and does."""

import logging
import math
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from unity_rl.errors import InputError, NoDisplayError
from unity_rl.rollout.collector import Collector, Controller, Experience
from unity_rl.rollout.exploration import RandomPolicy
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.context import open_env
from unity_rl.runner.diagnostics import Diagnostics
from unity_rl.runner.scores import SceneStatistics
from unity_rl.settings.parameters import samplers_at
from unity_rl.settings.run import EnvSettings
from unity_rl.storage.folder import safe_name
from unity_rl.types import Spec, Steps
from unity_rl.unity.demonstrations import find_recordings, read_demonstration
from unity_rl.viz.outputs import write_picture
from unity_rl.viz.rendering import sensor_picture

# Long enough for behaviours with slow decision periods to show themselves.
_EXCHANGES = 50
USUAL_SECONDS, MOST_SECONDS = 3, 30  # of random play; the longer while a warning is in doubt

logger = logging.getLogger(__name__)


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


def run_inspection(
    settings: EnvSettings, seconds: float | None, frames: Path | None
) -> dict[str, Any]:
    """``frames`` is the folder for one picture of each image sensor."""
    try:
        return _play(settings, seconds, frames, sees_images=True)
    except NoDisplayError as error:
        logger.warning("%s For now, what they show is not checked.", error)
        return _play(settings, seconds, frames, sees_images=False)


def _play(
    settings: EnvSettings, seconds: float | None, frames: Path | None, sees_images: bool
) -> dict[str, Any]:
    observers: dict[str, _Observer] = {}
    statistics = SceneStatistics()

    def add(name: str, spec: Spec) -> Controller:
        checks: dict[str, Any] = {
            "needs_endings": not settings.max_episode_steps,
            "sees_images": sees_images,
        }
        observers[name] = _Observer(spec, Diagnostics(name, spec, logs=False, **checks))
        return Controller(RandomPolicy(spec, settings.seed or 0), explore=False)

    with open_env(settings, needs_pictures=sees_images) as (pool, check_stop):
        pool.set_parameters(samplers_at(settings.environment_parameters, {}))
        collector = Collector(pool, add, settings.max_episode_steps)
        collector.reset()
        exchanges, started, has_said = 0, math.inf, False
        while True:
            for name, experience in collector.collect().items():
                observers[name].add(collector.batches[name], experience)
            statistics.add(pool.take_statistics())
            check_stop()
            if not any(each.agents for each in observers.values()):
                continue
            exchanges, started = exchanges + 1, min(started, time.monotonic())
            played = time.monotonic() - started
            if exchanges < _EXCHANGES or played < (USUAL_SECONDS if seconds is None else seconds):
                continue
            doubts = [text for each in observers.values() for text in each.diagnostics.doubts]
            if seconds is not None or not doubts or played >= MOST_SECONDS:
                break
            if not has_said and played > 2 * USUAL_SECONDS:
                has_said = True
                logger.info(
                    "Playing on for up to %d s, to see whether %s.", MOST_SECONDS, doubts[0]
                )
        behaviors = {
            name: (observers.get(name) or _Observer(spec, Diagnostics(name, spec))).describe()
            for name, spec in pool.specs.items()
        }
    for name, observer in observers.items() if sees_images else ():
        for index, image in observer.images.items():
            frames = frames or Path(tempfile.mkdtemp(prefix="unity-rl-frames-"))
            path = frames.absolute() / f"{safe_name(name)}-sensor-{index}.png"
            write_picture(sensor_picture(image), path)
            behaviors[name]["random_play"]["sensors"][index]["frame"] = str(path)
    findings = (found for each in observers.values() for found in each.diagnostics.findings)
    return {
        "behaviors": behaviors,
        "seconds": round(played, 3),
        "statistics": statistics.values(),
        "warnings": [each._asdict() for each in findings],
    }


class _Observer:
    """What one behaviour sees and earns."""

    def __init__(self, spec: Spec, diagnostics: Diagnostics) -> None:
        self.agents = 0
        self.diagnostics = diagnostics
        self.images: dict[int, np.ndarray] = {}  # the latest of each image sensor
        self._spec = spec
        self._live: set[int] = set()
        # The lowest and the highest of each value, by sensor.
        self._ranges = [[np.full(s.shape, np.inf), np.full(s.shape, -np.inf)] for s in spec.sensors]
        self._rewards = [np.zeros(0)]
        self._episodes: list[Episode] = []

    def add(self, steps: Steps, experience: Experience) -> None:
        self._live -= set(steps.keys[steps.ended].tolist())
        self._live |= set(steps.keys[~steps.ended].tolist())
        self.agents = max(self.agents, len(self._live))
        for index, (low, high) in enumerate(self._ranges if len(steps) else ()):
            values = steps.observations[index]
            np.fmin(low, values.min(axis=0), out=low)
            np.fmax(high, values.max(axis=0), out=high)
            if self._spec.sensors[index].is_image:
                self.images[index] = values[0]
        self._rewards.append(experience.transitions.rewards)
        self._episodes += experience.episodes
        self.diagnostics.add(experience)

    def describe(self) -> dict[str, Any]:
        self.diagnostics.check()
        rewards = np.concatenate(self._rewards)
        sensors = []
        for sensor, (low, high) in zip(self._spec.sensors, self._ranges, strict=True):
            values = np.concatenate([low.ravel(), high.ravel()])
            values = values / (255 if sensor.dtype == "uint8" else 1)
            sensors.append(_spread(values, mean=False) | {"unchanged": int((low == high).sum())})
        returns = [each.score for each in self._episodes]
        played = {
            "steps": len(rewards),
            "episodes": len(self._episodes),
            "sensors": sensors,
            "rewards": _spread(rewards) | {"not_zero": int(np.count_nonzero(rewards))},
            "returns": _spread(np.array(returns)),
            "lengths": _spread(np.array([each.length for each in self._episodes])),
            "doubts": self.diagnostics.doubts,
        }
        return {"agents": self.agents, **self._spec.to_dict(), "random_play": played}


def _spread(values: np.ndarray, mean: bool = True) -> dict[str, Any]:
    """Empty if there are none."""
    if not len(values := values[np.isfinite(values)].astype(float)):
        return {}
    limits = {"min": float(values.min()), "max": float(values.max())}
    return limits | ({"mean": float(values.mean())} if mean else {})
