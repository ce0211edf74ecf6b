"""Gymnasium's observations, actions and masks, to and from the trainer's arrays."""

import contextlib
import functools
import logging
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from unity_rl.errors import InputError
from unity_rl.types import Actions, Sensor, Spec

_LARGEST_REAL_BOUND = 1e30  # environments also write "no bound" as the largest float32
_MOST_COLOURS = 4
_MASK_KEYS = ("action_mask", "action_masks")

_Keys = tuple[Any, ...]  # those that lead to a member of a nested observation

logger = logging.getLogger(__name__)


class ObservationReader:
    """An observation is one sensor, unless it is a Dict or Tuple that holds an image.

    ``layout`` is the setting ``gym_image_layout``.
    """

    def __init__(
        self, space: spaces.Space[Any], frame_stack: int = 1, layout: str = "auto"
    ) -> None:
        if not space.is_np_flattenable:
            raise InputError(
                f"The observation space {space} has no fixed size. "
                "Wrap the environment so that it gives a Box."
            )
        self._readers = {
            keys: _SensorReader(_name(keys), member, frame_stack, layout)
            for keys, member in _sensor_spaces(space, layout)
        }
        self.sensors = tuple(reader.sensor for reader in self._readers.values())
        if layout in ("hwc", "chw") and not any(sensor.is_image for sensor in self.sensors):
            logger.warning("'gym_image_layout' has no effect: this game observes no image.")
        if layout == "legacy" and self.sensors != ObservationReader(space, frame_stack).sensors:
            logger.warning(
                "This run misreads the game's images or boards, because it began with an earlier "
                "unity-rl that did (gym_image_layout is legacy). Its policy has learned from that "
                "reading and would fail with another. Train a new run to read them properly."
            )

    def read(self, observation: Any, previous: list[np.ndarray] | None = None) -> list[np.ndarray]:
        """Frames are stacked oldest first, after ``previous``; an episode starts with copies."""
        return [
            reader.read(_member(observation, keys), previous[n] if previous else None)
            for n, (keys, reader) in enumerate(self._readers.items())
        ]


def _members(space: spaces.Space[Any]) -> dict[Any, spaces.Space[Any]]:
    if isinstance(space, spaces.Dict):
        return dict(space.items())
    return dict(enumerate(space)) if isinstance(space, spaces.Tuple) else {}


def _leaves(
    space: spaces.Space[Any], keys: _Keys = ()
) -> Iterator[tuple[_Keys, spaces.Space[Any]]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield keys, space
    for key, member in _members(space).items():
        yield from _leaves(member, (*keys, key))


def _sensor_spaces(
    space: spaces.Space[Any], layout: str, keys: _Keys = ()
) -> Iterator[tuple[_Keys, spaces.Space[Any]]]:
    members = _members(space)
    searched = [leaf for _, leaf in _leaves(space)]
    if layout == "legacy":  # it looks only at the outermost members
        searched = [] if keys else list(members.values())
    if members and any(len(_frame_shape(each, layout)) >= 3 for each in searched):
        for key, member in members.items():
            yield from _sensor_spaces(member, layout, (*keys, key))
    else:
        yield keys, space


def _member(observation: Any, keys: _Keys) -> Any:
    try:
        return functools.reduce(operator.getitem, keys, observation)
    except (LookupError, TypeError) as error:
        raise InputError(
            f"an observation lacks the member '{_name(keys)}', which observation_space declares. "
            "Make the two agree."
        ) from error


def _name(keys: _Keys) -> str:
    return "/".join(map(str, keys)) or "observation"


def _holds_bytes(space: spaces.Space[Any]) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() > 1


def _frame_shape(space: spaces.Space[Any], layout: str) -> tuple[int, ...]:
    """With three axes or more, it is an image."""
    is_board = isinstance(space, spaces.MultiBinary) and len(space.shape) >= 3
    if not (isinstance(space, spaces.Box) or (is_board and layout != "legacy")):
        return (spaces.flatdim(space),)
    shape = tuple(map(int, space.shape or ()))
    return (1, *shape) if len(shape) == 2 and _holds_bytes(space) else shape or (1,)


def _has_channels_last(first: int, middle: int, last: int, layout: str) -> bool:
    if layout in ("hwc", "chw"):
        return layout == "hwc"
    if layout == "auto":
        # A board may have more planes than rows. Its sides are equal, or differ by one (6 by 7).
        for slack in (0, 1) if min(first, last) > _MOST_COLOURS else (0,):
            first_is_side, last_is_side = (abs(each - middle) <= slack for each in (first, last))
            if first_is_side != last_is_side:
                return first_is_side
    return last <= first


class _SensorReader:
    """An image becomes [channels, height, width], and any other space but a Box a flat vector."""

    def __init__(self, name: str, space: spaces.Space[Any], frame_stack: int, layout: str) -> None:
        self._space = space
        self._frame_stack = frame_stack
        self._is_legacy = layout == "legacy"
        self._shape = shape = _frame_shape(space, layout)
        self._flattens = len(shape) == 1 and not isinstance(space, spaces.Box)
        self._choices = [
            (keys, leaf.start, leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
            for keys, leaf in _leaves(space)
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]
        self._leaves = [keys for keys, _ in _leaves(space)]
        self._checks_brightness, self._has_warned = True, False
        # A fourth axis, in front, is a wrapper's stack of frames. A grey image was given its first.
        is_grey = len(space.shape or ()) == 2 and not self._is_legacy
        self._channels_last = (
            len(shape) >= 3
            and not is_grey
            and _has_channels_last(shape[-3], shape[-2], shape[-1], layout)
        )
        # Bytes are divided by 255, which would leave little of a board that counts from 0 to 6.
        is_picture = isinstance(space, spaces.Box) and (self._is_legacy or space.high.max() == 255)
        dtype = "uint8" if len(shape) >= 3 and _holds_bytes(space) and is_picture else "float32"
        first, *rest = self._arrange(np.empty(shape, bool)).shape
        self.sensor = Sensor(name, (frame_stack * first, *rest), dtype)

    def read(self, observation: Any, previous: np.ndarray | None) -> np.ndarray:
        values = self._flatten(observation) if self._flattens else np.asarray(observation)
        if values.shape != self._shape:
            self._check_shape(values)
        if self.sensor.dtype == "uint8" and values.dtype != np.uint8:
            self._check_bytes(values)
        # A copy, since an environment may reuse its array for the next observation.
        frame = self._arrange(values.astype(self.sensor.dtype).reshape(self._shape))
        if self._frame_stack == 1:
            return frame
        if previous is None:
            return np.concatenate([frame] * self._frame_stack)
        return np.concatenate([previous[len(frame) :], frame])

    def _flatten(self, observation: Any) -> np.ndarray:
        for keys in self._leaves:
            _member(observation, keys)
        for keys, start, size in self._choices:  # Gymnasium would set another choice's one-hot
            value = np.asarray(_member(observation, keys))
            if ((value < start) | (value >= start + size)).any():
                self._refuse(
                    f"'{_name(keys) if keys else self.sensor.name}' is {value}, and "
                    f"observation_space allows {start} to {start + size - 1}. Widen the space, "
                    "or give it a start."
                )
        return np.asarray(spaces.flatten(self._space, observation))

    def _check_shape(self, values: np.ndarray) -> None:
        """Axes of length 1 do not move any value, and nor does a flat list."""
        sides, declared = ([n for n in each if n != 1] for each in (values.shape, self._shape))
        message = (
            f"'{self.sensor.name}' has the shape {values.shape}, and observation_space declares "
            f"{self._space.shape or self._shape}. Make the two agree."
        )
        if values.size != np.prod(self._shape):
            raise InputError(message)
        if self.sensor.is_image and len(sides) > 1 and sides != declared:
            self._refuse(message)

    def _check_bytes(self, values: np.ndarray) -> None:
        low, high = values.min(), values.max()
        if high >= 2:  # so a later frame that is as dark as a 0-to-1 picture is only dark
            self._checks_brightness = False
        is_unit = self._checks_brightness and values.dtype.kind == "f" and high > 0
        if is_unit or not (low >= 0 and high < 256):
            self._refuse(
                f"'{self.sensor.name}' is declared as uint8, which holds whole numbers from 0 to "
                f"255, but it has {values.dtype} values from {low:.3g} to {high:.3g}. Return "
                "uint8 values, or declare the Box with dtype=np.float32 and its true bounds."
            )

    def _refuse(self, problem: str) -> None:
        """A run that was trained on such values has to go on, and to be evaluated."""
        if not self._is_legacy:
            raise InputError(problem)
        if not self._has_warned:
            self._has_warned = True
            logger.warning("This run misreads its game: %s Then train a new run.", problem)

    def _arrange(self, values: np.ndarray) -> np.ndarray:
        if self._channels_last:
            values = np.moveaxis(values, -1, -3)
        return values.reshape(-1, *values.shape[-2:]) if values.ndim > 3 else values


class ActionWriter:
    """Maps the trainer's actions, in [-1, 1] or counted from 0, onto an action space."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self._space = space
        self.continuous_actions = 0
        self.discrete_branches: tuple[int, ...] = ()
        self.bounds: tuple[tuple[float | None, float | None], ...]  # see Spec.action_bounds
        if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.continuous_actions = space.low.size
            low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
            self._has_low, self._has_high = low > -_LARGEST_REAL_BOUND, high < _LARGEST_REAL_BOUND
            self._low = np.where(self._has_low, low, 0.0)
            self._high = np.where(self._has_high, high, 0.0)
            self._bounded = bool((self._has_low & self._has_high).all())
            lows = np.where(self._has_low, low, np.array(None)).tolist()
            highs = np.where(self._has_high, high, np.array(None)).tolist()
            self.bounds = tuple(zip(lows, highs, strict=True))
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            self.discrete_branches = tuple(sizes)
            branches = zip(np.ravel(space.start).tolist(), sizes, strict=True)
            self.bounds = tuple((first, first + size - 1) for first, size in branches)
        elif isinstance(space, spaces.MultiBinary):
            count = spaces.flatdim(space)
            self.discrete_branches, self.bounds = (2,) * count, ((0, 1),) * count
        else:
            raise InputError(
                f"The action space {space} is not supported. Wrap the environment so that it "
                "takes a Box of floats, a Discrete, a MultiDiscrete or a MultiBinary."
            )

    def write(self, actions: Actions) -> np.ndarray:
        """[copies, *space.shape]"""
        space: Any = self._space
        if not self.continuous_actions:
            choices = actions.discrete.reshape(-1, *space.shape) + getattr(space, "start", 0)
            return choices.astype(space.dtype)
        unit = actions.continuous.astype(np.float64).clip(-1, 1)
        values = self._low + (unit + 1) / 2 * (self._high - self._low)
        if not self._bounded:
            # Undoing the policy's tanh reaches about ±7, or e^±7 from a single bound.
            free = np.arctanh(unit.clip(-0.999999, 0.999999))
            values = np.select(
                [self._has_low & self._has_high, self._has_low, self._has_high],
                [values, self._low + np.exp(free), self._high - np.exp(-free)],
                free,
            )
        return values.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)


def in_box_units(actions: Actions, spec: Spec) -> np.ndarray:
    """The continuous ones, as a task with that spec's bounds is given them."""
    bounds = np.array(spec.action_bounds, np.float32).T  # NaN where there is none
    low, high = np.nan_to_num(bounds[0], nan=-np.inf), np.nan_to_num(bounds[1], nan=np.inf)
    return ActionWriter(spaces.Box(low, high)).write(actions)


def _has_mask_method(environment: gymnasium.Env[Any, Any]) -> bool:
    """As for MaskablePPO. Below a wrapper that changes the actions, it speaks of other ones."""
    if not environment.has_wrapper_attr("action_masks"):
        return False
    layer = environment
    while isinstance(layer, gymnasium.Wrapper) and not hasattr(layer, "action_masks"):
        has_own_space = layer.action_space != layer.env.action_space
        if has_own_space or isinstance(layer, gymnasium.ActionWrapper):
            if not isinstance(layer.action_space, spaces.Box):
                logger.warning(
                    "The game's action_masks() is not used, since %s changes its actions. Give "
                    "that wrapper an action_masks() of its own.",
                    type(layer).__name__,
                )
            return False
        layer = layer.env
    return True


class MaskReader:
    """Finds a game's masks wherever another library would look. Any one of them can forbid."""

    def __init__(self, environment: gymnasium.Env[Any, Any], branches: tuple[int, ...]) -> None:
        self._branches = branches
        self._has_method = _has_mask_method(environment)
        self._keys = []  # in the observation, as for RLlib and PettingZoo
        members = _members(environment.observation_space)
        for key in (*_MASK_KEYS, "mask") if "obs" in members else _MASK_KEYS:  # and for Tianshou
            if key in members and spaces.flatdim(members[key]) == sum(branches):
                self._keys.append(key)
            elif key in members and key in _MASK_KEYS:
                logger.warning(
                    "The observation's '%s' forbids nothing: a mask needs one value for each "
                    "discrete choice, and this game has %d choices.",
                    *(key, sum(branches)),
                )

    def read(
        self, environment: gymnasium.Env[Any, Any], observation: Any, info: Mapping[str, Any]
    ) -> np.ndarray | None:
        """[sum of branches] bool, where True forbids. None if the game gives no mask."""
        if not self._branches:
            return None
        masks = {f"info['{key}']": info[key] for key in _MASK_KEYS if key in info}
        masks |= {f"the observation's '{key}'": observation[key] for key in self._keys}
        if self._has_method:
            found = environment.get_wrapper_attr("action_masks")
            masks["action_masks()"] = found() if callable(found) else found
        each = [self._forbidden(mask, name) for name, mask in masks.items() if mask is not None]
        return functools.reduce(operator.or_, each) if each else None

    def read_final(
        self, environment: gymnasium.Env[Any, Any], observation: Any, info: Mapping[str, Any]
    ) -> np.ndarray | None:
        """No action follows a time limit, so a game may then allow none, or fail to answer."""
        forbidden = None
        with contextlib.suppress(Exception):
            forbidden = self.read(environment, observation, info)
        starts = np.cumsum((0, *self._branches[:-1]))
        if forbidden is None or np.logical_and.reduceat(forbidden, starts).any():
            return None
        return forbidden

    def _forbidden(self, mask: Any, name: str) -> np.ndarray:
        try:
            values = np.asarray(mask, np.float32).ravel()
        except (TypeError, ValueError):  # one array for each branch, of different lengths
            values = np.concatenate([np.ravel(part) for part in mask])
        if len(values) != sum(self._branches) or not (values.min() >= 0 and values.max() <= 1):
            raise InputError(
                f"{name} gives {np.array2string(values, threshold=12)}, for the branches "
                f"{list(self._branches)}. A mask needs {sum(self._branches)} values, one for each "
                "choice of each branch: 1 or True allows it, and 0 or False forbids it."
            )
        return values == 0
