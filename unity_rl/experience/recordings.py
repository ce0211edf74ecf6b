"""From ``.demo`` files and folders to transitions that fit a behaviour."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unity_rl.bridge.demonstrations import Demonstration, find_recordings, read_demonstration
from unity_rl.bridge.images import arrange_floats, choose_order
from unity_rl.errors import InputError
from unity_rl.experience.transitions import Transitions
from unity_rl.paths import user_path
from unity_rl.settings.parts import RecordingSettings
from unity_rl.steps import Sensor, Spec

_FIRST_NUMBER = 2**62  # past any that a tracker gives, so that replay links none of them wrongly
_COMPARED_IMAGES = 100
_CLEARLY_ROUGHER = 1.5

logger = logging.getLogger(__name__)


class Recordings:
    """Parts of a run that use the same recording share one copy of its transitions."""

    def __init__(self, image_order: str = "auto", renamed: Mapping[str, str] = {}) -> None:
        """These are the settings ``float_image_order`` and ``renamed_sensors``."""
        self._image_order = image_order
        self._renamed = renamed
        self._files: dict[Path, Demonstration] = {}
        self._transitions: dict[tuple[str, str, Spec], Transitions] = {}

    def read(self, name: str) -> dict[Path, Demonstration]:
        paths = find_recordings(user_path(name))
        for path in paths:
            if path not in self._files:
                self._files[path] = read_demonstration(path)
        return {path: self._files[path] for path in paths}

    def transitions(self, settings: RecordingSettings, spec: Spec) -> Transitions:
        key = settings.path, settings.action_record, spec
        if key not in self._transitions:
            parts, number = [], _FIRST_NUMBER
            image_order = choose_order(self._image_order, spec.package_version)
            for path, recording in self.read(settings.path).items():
                recording = _with_images_in_order(path, recording, image_order)
                recording = _with_sensors_in_order(path, recording, spec, self._renamed)
                parts.append(_to_transitions(path, recording, spec, settings.action_record, number))
                number += len(parts[-1])  # replay counts on there being no gap
            if not sum(map(len, parts)):
                raise InputError(f"{settings.path} holds no step to learn from. Record for longer.")
            self._transitions[key] = Transitions.concatenate(parts)
            self._files.clear()  # a recording of a camera is large
        return self._transitions[key]


def _with_images_in_order(path: Path, recording: Demonstration, order: str) -> Demonstration:
    """A recording is taken to come from the same package as the scene."""
    observations = list(recording.steps.observations)
    for index in recording.unordered_images:
        written, sensor = observations[index], recording.spec.sensors[index]
        observations[index] = arrange_floats(written, sensor.shape, order)
        some = slice(None, None, 1 + len(written) // _COMPARED_IMAGES)
        other = arrange_floats(written[some], sensor.shape, "hwc" if order == "chw" else "chw")
        # Only a hint: a true image of fine stripes is also rougher than its scrambled self.
        if _roughness(observations[index][some]) > _CLEARLY_ROUGHER * _roughness(other):
            logger.warning(
                "The uncompressed images '%s' in %s look scrambled when read in this scene's "
                "order, %s. ML-Agents changed that order after package 4.0.0. If the file was "
                "recorded with another package than the scene's, record it again.",
                *(sensor.name, path, order),
            )
    return _with_observations(recording, observations)


def _roughness(images: np.ndarray) -> float:
    """The total difference between neighbouring pixels."""
    return float(sum(np.abs(np.diff(images, axis=axis)).sum() for axis in (2, 3)))


def _with_sensors_in_order(
    path: Path, recording: Demonstration, spec: Spec, renamed: Mapping[str, str]
) -> Demonstration:
    try:
        places = spec.sensor_order(recording.spec, renamed)
    except InputError:
        recorded, own = ([each.name for each in s.sensors] for s in (recording.spec, spec))
        doubt = (
            f"{path} was recorded with the sensors {recorded}, and the behaviour has {own}. "
            "Neither names nor shapes tell which is which"
        )
        fix = 'give the new name of each recorded one with --set "renamed_sensors={OLD: NEW}".'
        if str(recording.spec) != str(spec):
            raise InputError(f"{doubt}, so {fix}") from None
        logger.warning("%s, so they are paired in that order. If that is wrong, %s", doubt, fix)
        return recording
    if places is None:
        raise InputError(
            f"{path} was recorded with {recording.spec}, but the behaviour in this scene has "
            f"{spec}. Record it again in this scene, or give another file."
        )
    return _with_observations(
        recording, [recording.steps.observations[i] for i in np.argsort(places)]
    )


def _with_observations(recording: Demonstration, observations: list[np.ndarray]) -> Demonstration:
    steps = dataclasses.replace(recording.steps, observations=tuple(observations))
    return dataclasses.replace(recording, steps=steps)


def _to_transitions(
    path: Path, recording: Demonstration, spec: Spec, action_record: str, first_number: int
) -> Transitions:
    steps = recording.steps
    if action_record == "auto":
        action_record = recording.action_record
    actions = recording.actions[1:] if action_record == "next" else recording.actions[:-1]
    # Where an ending already shows the next episode, a time limit has nothing to bootstrap from.
    usable = ~steps.truncated[1:] if recording.endings_begin_episodes else ~steps.ended[:-1]
    in_range = ((actions.discrete >= 0) & (actions.discrete < spec.discrete_branches)).all(axis=1)
    if wrong := np.count_nonzero(usable & ~in_range):
        logger.warning(
            "%d steps of %s choose an action that their branch lacks, and are left out.",
            wrong,
            path,
        )
    rows = np.flatnonzero(usable & in_range)
    logger.info(
        "%s gives %s steps, each with the action in the %s record.",
        *(path, f"{len(rows):,}", action_record),
    )

    numbers = first_number + np.arange(len(rows))
    follows = (np.diff(rows, prepend=-2) == 1) & ~steps.ended[rows]
    observations = list(map(_stored_like, steps.observations, spec.sensors))
    discrete, rewards = actions.discrete[rows], (steps.rewards + steps.group_rewards)[rows + 1]
    # Masks do not bind a heuristic. An ending has none, so in a target the last one holds.
    masks = steps.forbidden & ~steps.ended[:, None]
    masks[rows[:, None], discrete + np.array(spec.branch_starts, np.int64)] = False
    return Transitions(
        numbers=numbers,
        previous=np.where(follows, numbers - 1, -1),
        workers=np.zeros(len(rows), np.int64),
        observations=tuple(sensor[rows] for sensor in observations),
        forbidden=masks[rows],
        continuous_actions=actions.continuous[rows].clip(-1, 1),
        discrete_actions=discrete,
        log_probabilities=np.zeros(len(rows), np.float32),
        rewards=rewards,
        branch_rewards=rewards[:, None].repeat(discrete.shape[1], axis=1),
        next_observations=tuple(sensor[rows + 1] for sensor in observations),
        next_forbidden=masks[rows + ~steps.ended[rows + 1]],
        terminated=(steps.ended & ~steps.truncated)[rows + 1],
        truncated=steps.truncated[rows + 1],
    )


def _stored_like(values: np.ndarray, sensor: Sensor) -> np.ndarray:
    """An image may have been recorded with another compression than the scene's."""
    if values.dtype == sensor.dtype:
        return values
    if sensor.dtype == "uint8":
        return (values.clip(0, 1) * 255).round().astype(np.uint8)
    return values * np.float32(1 / 255)
