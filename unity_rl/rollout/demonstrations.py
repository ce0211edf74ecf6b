"""From ``.demo`` files and folders to transitions that fit a behaviour."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unity_rl.errors import InputError
from unity_rl.files import user_path
from unity_rl.rollout.action_table import read_action_table
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import RecordingSettings
from unity_rl.types import Sensor, Spec, as_dtype
from unity_rl.unity.demonstrations import Demonstration, find_recordings, read_demonstration
from unity_rl.unity.images import arrange_floats, choose_order

_FIRST_NUMBER = 2**62  # past any that a tracker gives, so that replay links none of them wrongly
_COMPARED_IMAGES = 100
_CLEARLY_ROUGHER = 1.5

logger = logging.getLogger(__name__)


# From the numbers of a file's records, to what one sensor saw there, or to their masks.
Reader = Callable[[np.ndarray], np.ndarray]


class _File(NamedTuple):
    steps: Transitions  # without observations and masks
    records: np.ndarray  # where each of those begins
    readers: list[Reader]  # for each of the behaviour's sensors, and then for the masks


class Recording:
    """The transitions of a file or a folder. Observations stay as their files hold them, and only
    those of the rows that are asked for are decoded."""

    def __init__(self, files: Sequence[_File]) -> None:
        self.steps = Transitions.concatenate([file.steps for file in files])
        self._files = [(file.records, file.readers) for file in files]
        self._starts = np.cumsum([0, *(len(file.records) for file in files)])
        self._sensors = range(len(files[0].readers) - 1)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: np.ndarray) -> Transitions:
        steps = self.steps[rows]
        return dataclasses.replace(
            steps,
            observations=tuple(self.observations(rows)),
            forbidden=self.forbidden(rows),
            next_observations=tuple(self._read(i, rows, later=1) for i in self._sensors),
            # An ending has no mask, so in a target the last one holds.
            next_forbidden=self._read(-1, rows, later=~(steps.terminated | steps.truncated)),
        )

    def observations(self, rows: np.ndarray, without: Collection[int] = ()) -> list[np.ndarray]:
        """The sensors in ``without`` get no rows."""
        return [self._read(i, rows[:0] if i in without else rows) for i in self._sensors]

    def forbidden(self, rows: np.ndarray) -> np.ndarray:
        return self._read(-1, rows)

    def _read(self, reader: int, rows: np.ndarray, later: int | np.ndarray = 0) -> np.ndarray:
        files, parts = self._starts.searchsorted(rows, side="right") - 1, []
        later = np.broadcast_to(later, len(rows))
        for file in np.unique(files).tolist() or [0]:
            records, readers = self._files[file]
            own = files == file
            parts.append(readers[reader](records[rows[own] - self._starts[file]] + later[own]))
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts)[files.argsort(kind="stable").argsort()]


class Recordings:
    """A run's recordings and action tables. Each file is read once, whatever parts use it."""

    def __init__(self, image_order: str = "auto", renamed: Mapping[str, str] = {}) -> None:
        """These are the settings ``float_image_order`` and ``renamed_sensors``."""
        self._image_order = image_order
        self._renamed = renamed
        self._loaded: dict[tuple[str, str, Spec], Recording] = {}
        self._read_file = functools.cache(read_demonstration)
        self.read_table = functools.cache(read_action_table)

    def read(self, name: str) -> dict[Path, Demonstration]:
        return {path: self._read_file(path) for path in find_recordings(user_path(name))}

    def load(self, settings: RecordingSettings, spec: Spec) -> Recording:
        key = settings.path, settings.action_record, spec
        if key not in self._loaded:
            files, number = [], _FIRST_NUMBER
            image_order = choose_order(self._image_order, spec.package_version)
            for path, recording in self.read(settings.path).items():
                _warn_if_scrambled(path, recording, image_order)
                order = _sensor_order(path, recording, spec, self._renamed)
                sensors: list[Reader] = [
                    functools.partial(_read_sensor, recording, index, sensor, image_order)
                    for index, sensor in zip(order, spec.sensors, strict=True)
                ]
                steps, records, masks = _to_transitions(
                    path, recording, spec, settings.action_record, number
                )
                files.append(_File(steps, records, [*sensors, masks.__getitem__]))
                number += len(steps)  # replay counts on there being no gap
            if number == _FIRST_NUMBER:
                raise InputError(f"{settings.path} holds no step to learn from. Record for longer.")
            self._loaded[key] = Recording(files)
        return self._loaded[key]


def _read_sensor(
    recording: Demonstration, index: int, sensor: Sensor, image_order: str, rows: np.ndarray
) -> np.ndarray:
    """A recording is taken to come from the same package as the scene."""
    values = recording.observations(index, rows)
    if index in recording.unordered_images:
        values = arrange_floats(values, sensor.shape, image_order)
    return as_dtype(values, sensor.dtype)


def _warn_if_scrambled(path: Path, recording: Demonstration, order: str) -> None:
    for index in recording.unordered_images:
        written, sensor = recording.steps.observations[index], recording.spec.sensors[index]
        some = written[:: 1 + len(written) // _COMPARED_IMAGES]
        own, other = (
            sum(_roughness(arrange_floats(image, sensor.shape, each)) for image in some)
            for each in (order, "hwc" if order == "chw" else "chw")
        )
        # Only a hint: a true image of fine stripes is also rougher than its scrambled self.
        if own > _CLEARLY_ROUGHER * other:
            logger.warning(
                "The uncompressed images '%s' in %s look scrambled when read in this scene's "
                "order of channels, height and width (%s). ML-Agents changed that order after "
                "package 4.0.0. If the file was recorded with another package than the scene's, "
                "record it again.",
                *(sensor.name, path, order),
            )


def _roughness(images: np.ndarray) -> float:
    """The total difference between neighbouring pixels."""
    return float(sum(np.abs(np.diff(images, axis=axis)).sum() for axis in (2, 3)))


def _sensor_order(
    path: Path, recording: Demonstration, spec: Spec, renamed: Mapping[str, str]
) -> list[int]:
    """Where each of the behaviour's sensors is among the recorded ones."""
    try:
        places = spec.sensor_order(recording.spec, renamed)
    except InputError:
        recorded, own = ([each.name for each in s.sensors] for s in (recording.spec, spec))
        doubt = (
            f"{path} was recorded with the sensors {recorded}, and the behaviour has {own}. "
            "Neither names nor shapes tell which is which"
        )
        fix = 'give the new name of each recorded one with --set "renamed_sensors={OLD: NEW}".'
        if not recording.spec.has_shapes_of(spec):
            raise InputError(f"{doubt}, so {fix}") from None
        logger.warning("%s, so they are paired in that order. If that is wrong, %s", doubt, fix)
        return list(range(len(spec.sensors)))
    if places is None:
        raise InputError(
            f"{path} was recorded with {recording.spec}, but the behaviour in this scene has "
            f"{spec}. Record it again in this scene, or give another file."
        )
    return np.argsort(places).tolist()


def _to_transitions(
    path: Path, recording: Demonstration, spec: Spec, action_record: str, first_number: int
) -> tuple[Transitions, np.ndarray, np.ndarray]:
    """Without observations and masks; the record at which each begins; and each record's mask."""
    steps = recording.steps
    if action_record == "auto":
        action_record = recording.action_record
    actions = recording.actions[1:] if action_record == "next" else recording.actions[:-1]
    # Where an ending already shows the next episode, a time limit has nothing to bootstrap from.
    usable = ~steps.truncated[1:] if recording.endings_begin_episodes else ~steps.ended[:-1]
    in_range = ((actions.discrete >= 0) & (actions.discrete < spec.discrete_branches)).all(axis=1)
    if wrong := np.count_nonzero(usable & ~in_range):
        logger.warning(
            "%d steps of %s choose an action that their branch lacks, and are left out. Check "
            "that the agent's Heuristic writes only numbers from 0 to below the branch's size.",
            wrong,
            path,
        )
    rows = np.flatnonzero(usable & in_range)
    logger.info(
        "%s gives %s steps. Each observation is paired with the action in the %s record "
        "(the setting action_record).",
        *(path, f"{len(rows):,}", action_record),
    )

    numbers = first_number + np.arange(len(rows))
    follows = (np.diff(rows, prepend=-2) == 1) & ~steps.ended[rows]
    discrete, rewards = actions.discrete[rows], (steps.rewards + steps.group_rewards)[rows + 1]
    if (masks := steps.forbidden).any():  # they bind neither a heuristic nor an ending
        masks = masks & ~steps.ended[:, None]
        masks[rows[:, None], discrete + np.array(spec.branch_starts, np.int64)] = False
    transitions = Transitions(
        numbers=numbers,
        previous=np.where(follows, numbers - 1, -1),
        workers=np.zeros(len(rows), np.int64),
        observations=(),
        forbidden=np.zeros((len(rows), 0), bool),
        continuous_actions=actions.continuous[rows].clip(-1, 1),
        discrete_actions=discrete,
        log_probabilities=np.zeros(len(rows), np.float32),
        rewards=rewards,
        branch_rewards=rewards[:, None].repeat(discrete.shape[1], axis=1),
        next_observations=(),
        next_forbidden=np.zeros((len(rows), 0), bool),
        terminated=(steps.ended & ~steps.truncated)[rows + 1],
        truncated=steps.truncated[rows + 1],
    )
    return transitions, rows, masks
