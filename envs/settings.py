"""Read the trainer's side channels: engine settings and environment parameters."""

import logging
import struct
import uuid
from collections.abc import Callable, Collection, Iterator

import numpy as np

ENGINE_CHANNEL = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETER_CHANNEL = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
# Not Unity's. An example scene that is watched sends its pictures on it.
PICTURE_CHANNEL = uuid.UUID("6f0c1d52-93b4-4a7e-b1c8-27d95e40a6f3")

# Kind of engine message: name, payload format.
_ENGINE_SETTINGS = {
    0: ("resolution", "ii"),
    1: ("quality_level", "i"),
    2: ("time_scale", "f"),
    3: ("target_frame_rate", "i"),
    4: ("capture_frame_rate", "i"),
}
_CONSTANT, _SAMPLED = 0, 1
_UNIFORM, _GAUSSIAN, _MULTI_RANGE = 0, 1, 2

log = logging.getLogger(__name__)


class Parameters:
    """Environment parameters. As in Unity, every read of a sampled one draws afresh."""

    def __init__(self, known: Collection[str]) -> None:
        self._known = known
        self._samplers: dict[str, Callable[[], float]] = {}

    def draw(self, name: str, default: float, count: int) -> np.ndarray:
        sampler = self._samplers.get(name, lambda: default)
        return np.array([sampler() for _ in range(count)])

    def set(self, name: str, sampler: Callable[[], float], description: str) -> None:
        if name in self._known:
            self._samplers[name] = sampler
            log.info("parameter %s: %s", name, description)
        else:
            known = ", ".join(self._known) or "none"
            log.warning("ignored parameter %s: this scene reads %s", name, known)


def read_side_channels(data: bytes, parameters: Parameters) -> None:
    for channel, payload in _frames(data):
        if channel == ENGINE_CHANNEL:
            _log_engine_setting(payload)
        elif channel == PARAMETER_CHANNEL:
            _read_parameter(payload, parameters)
        else:
            log.info("ignored a message on side channel %s", channel)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.rest = data

    def read(self, layout: str) -> tuple:
        values = struct.unpack_from("<" + layout, self.rest)
        self.rest = self.rest[struct.calcsize("<" + layout) :]
        return values

    def read_counted(self, item: str) -> tuple:
        (count,) = self.read("i")
        return self.read(f"{count}{item}")


def _frames(data: bytes) -> Iterator[tuple[uuid.UUID, _Reader]]:
    frames = _Reader(data)
    while frames.rest:
        (channel,) = frames.read("16s")
        (payload,) = frames.read_counted("s")
        yield uuid.UUID(bytes_le=channel), _Reader(payload)


def _log_engine_setting(payload: _Reader) -> None:
    """A stand-in has no window and never waits for a clock, so these have no other effect."""
    (kind,) = payload.read("i")
    if kind not in _ENGINE_SETTINGS:
        log.warning("ignored an engine setting of unknown kind %d", kind)
        return
    name, layout = _ENGINE_SETTINGS[kind]
    log.info("engine %s: %s", name, "x".join(f"{value:g}" for value in payload.read(layout)))


def _read_parameter(payload: _Reader, parameters: Parameters) -> None:
    name = payload.read_counted("s")[0].decode("ascii", errors="replace")
    (kind,) = payload.read("i")
    if kind == _CONSTANT:
        (value,) = payload.read("f")
        parameters.set(name, lambda: value, f"{value:g}")
    elif kind == _SAMPLED:
        _read_sampler(name, payload, parameters)
    else:
        log.warning("ignored parameter %s: unknown kind %d", name, kind)


def _read_sampler(name: str, payload: _Reader, parameters: Parameters) -> None:
    seed, sampler = payload.read("ii")
    random = seeded_generator(seed)

    def between(low: float, high: float) -> float:
        # Unity accepts the bounds in either order, and Generator.uniform does not.
        return low + (high - low) * random.random()

    if sampler == _UNIFORM:
        low, high = payload.read("ff")
        parameters.set(name, lambda: between(low, high), f"uniform, {low:g} to {high:g}")
    elif sampler == _GAUSSIAN:
        mean, deviation = payload.read("ff")
        description = f"Gaussian, mean {mean:g}, deviation {deviation:g}"
        parameters.set(name, lambda: random.normal(mean, abs(deviation)), description)
    elif sampler == _MULTI_RANGE:
        ranges = np.reshape(payload.read_counted("f"), (-1, 2))
        widths = np.abs(ranges[:, 1] - ranges[:, 0])
        chances = widths / widths.sum() if widths.any() else None
        description = f"uniform over {ranges.round(6).tolist()}"
        parameters.set(name, lambda: between(*random.choice(ranges, p=chances)), description)
    else:
        log.warning("ignored parameter %s: unknown sampler %d", name, sampler)


def seeded_generator(seed: int) -> np.random.Generator:
    # Seeds on the wire are signed 32-bit integers, and NumPy refuses negative ones.
    return np.random.default_rng(seed % 2**32)
