"""Where frames come from: a Gymnasium render, a drawing of a stand-in, or a camera sensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from unity_rl.errors import InputError
from unity_rl.pools.base import EnvPool
from unity_rl.settings.run import EnvSettings
from unity_rl.steps import Steps

# The protocol does not tell a scene's decision period. This is Unity's default, five ticks.
_SENSOR_FRAME_RATE = 10.0
_SLOWEST_FRAME_RATE = 0.01
_SMALLEST_SIDE = 256


@dataclass(frozen=True)
class View:
    behavior: str
    frame_rate: float
    draw: Callable[[Steps, int], np.ndarray]  # for an agent's row, [height, width, 3] bytes
    shows_endings: bool = False


def choose_view(settings: EnvSettings, pool: EnvPool) -> View | None:
    """None, until a behaviour with a picture has appeared."""
    for name, spec in pool.specs.items():
        if settings.kind == "gym":
            return _gym_view(name, pool)
        if settings.kind == "standin" and (view := _standin_view(name)):
            return view
        images = [index for index, sensor in enumerate(spec.sensors) if sensor.is_image]
        if images:
            return _sensor_view(
                name, max(images, key=lambda i: math.prod(spec.sensors[i].shape[1:]))
            )
    return None


def sensor_picture(image: np.ndarray) -> np.ndarray:
    """From [channels, height, width]. A stack of colour frames shows its latest."""
    if image.dtype != np.uint8:
        image = (np.nan_to_num(image).clip(0, 1) * 255).round().astype(np.uint8)
    colours = image[-3:] if len(image) % 3 == 0 else image.max(axis=0, keepdims=True).repeat(3, 0)
    zoom = math.ceil(_SMALLEST_SIDE / max(image.shape[1:]))
    return colours.transpose(1, 2, 0).repeat(zoom, axis=0).repeat(zoom, axis=1)


def _gym_view(name: str, pool: EnvPool) -> View:
    from unity_rl.pools.gym import GymPool

    assert isinstance(pool, GymPool)
    try:
        rate = float(pool.frame_rate)
    except (TypeError, ValueError):
        rate = math.nan
    if not _SLOWEST_FRAME_RATE <= rate < math.inf:
        raise InputError(
            f"The render_fps in the metadata of '{name}' is {pool.frame_rate!r}. Set it to the "
            "frames that the game shows in a second, such as 30."
        )
    return View(name, rate, lambda steps, row: pool.draw())


def _standin_view(name: str) -> View | None:
    from unity_rl.envs.pictures import PICTURES

    if name not in PICTURES:
        return None
    draw, frame_rate = PICTURES[name]
    return View(name, frame_rate, lambda steps, row: draw(steps.observations[0][~steps.ended]))


def _sensor_view(name: str, sensor: int) -> View:
    def draw(steps: Steps, row: int) -> np.ndarray:
        return sensor_picture(steps.observations[sensor][row])

    return View(name, _SENSOR_FRAME_RATE, draw, shows_endings=True)
