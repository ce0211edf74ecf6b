"""Turning an evaluation's steps into frames, for a window, a video or PNG files."""

import contextlib
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mlagents_envs.side_channel import IncomingMessage, SideChannel

from unity_rl.envs.settings import PICTURE_CHANNEL
from unity_rl.errors import InputError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.graphics import has_display
from unity_rl.pools.opening import is_example_scene
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Steps
from unity_rl.unity.side_channels import SideChannelRouter
from unity_rl.viz.outputs import VIDEO_FORMATS, Frame, FrameFiles, Output, Video, Window

# The protocol does not tell a scene's decision period. This is Unity's default, five ticks.
_SENSOR_FRAME_RATE = 10.0
_SLOWEST_FRAME_RATE = 0.01
_SMALLEST_SIDE = 256
# After this many rounds of decisions a scene has shown its sensors, and an unseen agent has left.
_MOST_ROUNDS_UNSEEN = 200


@dataclass(frozen=True)
class View:
    """Where a scene's pictures come from."""

    behavior: str
    frame_rate: float
    draw: Callable[[Steps, int], np.ndarray]  # for an agent's row, [height, width, 3] bytes
    shows_endings: bool = False


@dataclass(frozen=True)
class RenderOptions:
    render: bool = False
    video: Path | None = None
    frames: Path | None = None

    def needs_window(self, settings: EnvSettings) -> bool:
        """Unity has one of its own."""
        return self.render and settings.kind in ("gym", "standin")

    def needs_frames(self, settings: EnvSettings) -> bool:
        return bool(self.needs_window(settings) or self.video or self.frames)

    def validate(self) -> None:
        if self.render and not has_display():
            raise InputError("--render needs a display, and there is none. Use --video FILE.")
        if self.video and self.video.suffix.lower() not in VIDEO_FORMATS:
            raise InputError(f"--video is {self.video}. End its name with .mp4 or .gif.")
        if self.video and self.video.is_dir():
            raise InputError(f"--video is {self.video}, which is a folder. Give it a file's name.")
        if self.frames and any(self.frames.glob("episode-*")):
            raise InputError(f"{self.frames} already holds frames. Choose another folder.")


class ScenePictures(SideChannel):
    """What an example scene has drawn of its first area, where the followed agent is.

    One message can hold two pictures: the end of an episode, and the start of the next.
    """

    def __init__(self) -> None:
        super().__init__(PICTURE_CHANNEL)

    def on_message_received(self, msg: IncomingMessage) -> None:
        self._frame_rate = msg.read_float32()
        shape = -1, msg.read_int32(), msg.read_int32(), 3
        self._pictures = np.frombuffer(msg.buffer, np.uint8, offset=msg.offset).reshape(shape)

    def view(self, behavior: str) -> View:
        def draw(steps: Steps, row: int) -> np.ndarray:
            return self._pictures[0 if steps.ended[row] else -1]

        return View(behavior, self._frame_rate, draw, shows_endings=True)


def listen_for_pictures(settings: EnvSettings, channels: SideChannelRouter) -> ScenePictures | None:
    if not is_example_scene(settings):
        return None
    if settings.worker_count > 1:
        raise InputError(f"Only one player of {settings.env} can be watched. Leave out num_envs.")
    channels.listen(pictures := ScenePictures())
    return pictures


class Renderer:
    """Follows one agent, so that episodes and steps are that agent's."""

    def __init__(
        self,
        options: RenderOptions,
        settings: EnvSettings,
        pool: EnvPool,
        episodes: int,
        pictures: ScenePictures | None,
    ) -> None:
        self._settings = settings
        self._pool = pool
        self._episodes = episodes
        self._pictures = pictures
        self._view: View | None = None
        self._key: int | None = None
        self._episode = self._step = self._rounds_unseen = 0
        self._first_frame: Frame | None = None
        self._outputs: list[Output] = []
        if options.needs_frames(settings) and not has_display():
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame prints an error
        with contextlib.ExitStack() as opened:
            if options.video:
                self._add(Video(options.video), opened)
            if options.frames:
                self._add(FrameFiles(options.frames), opened)
            if options.needs_window(settings):
                self._add(Window(str(settings.env)), opened)
            self._cleanup = opened.pop_all()

    def watch(self, batches: Mapping[str, Steps]) -> None:
        if not self._outputs:
            return
        self._rounds_unseen += 1
        self._view = self._view or choose_view(self._settings, self._pool, self._pictures)
        if self._view is None and self._rounds_unseen > _MOST_ROUNDS_UNSEEN:
            self.check_has_camera()
        if self._view is None or self._view.behavior not in batches:
            return
        steps = batches[self._view.behavior]
        for row in self._follow(steps):
            if self._view.shows_endings or not steps.ended[row]:
                self._show(self._view.draw(steps, row), self._view.frame_rate)
            self._step += 1
            if steps.ended[row]:
                self._episode, self._step = self._episode + 1, 0

    def check_has_camera(self) -> None:
        if self._outputs and self._view is None:
            raise InputError(
                "The scene has no camera sensor, so there is nothing to take frames from. Add "
                "one, or use --render and a screen recorder."
            )

    def close(self) -> None:
        self._cleanup.close()

    def _add(self, output: Output, opened: contextlib.ExitStack) -> None:
        self._outputs.append(output)
        opened.callback(output.close)

    def _follow(self, steps: Steps) -> list[int]:
        """Its rows. Another agent takes over if it has not come back from an ending, or is gone."""
        deciding = steps.keys[~steps.ended]
        is_free = self._step == 0 or self._rounds_unseen > _MOST_ROUNDS_UNSEEN
        if is_free and len(deciding) and self._key not in steps.keys:
            self._key = int(deciding[0])
            self._episode, self._step = self._episode + (self._step > 0), 0
        rows = np.flatnonzero(steps.keys == self._key).tolist()
        if rows:
            self._rounds_unseen = 0
        return rows

    def _show(self, pixels: np.ndarray, frame_rate: float) -> None:
        frame = Frame(self._episode + 1, self._step, pixels, frame_rate)
        if self._step == 0:  # held back, since evaluation ends just as an episode opens
            self._first_frame = frame
        elif frame.episode <= self._episodes:
            for each in filter(None, (self._first_frame, frame)):
                for output in self._outputs:
                    output.add(each)
            self._first_frame = None


def choose_view(
    settings: EnvSettings, pool: EnvPool, pictures: ScenePictures | None
) -> View | None:
    """None, until a behaviour with a picture has appeared."""
    for name, spec in pool.specs.items():
        if pictures:
            return pictures.view(name)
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
