"""What crosses the boundary between an environment and the trainer: specs, steps, actions."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from unity_rl.errors import InputError

# From the top, a key holds the worker (13 bits), its stream (18) and Unity's agent id (32).
# A stream is one team of one behaviour in one launch, so no two of those ever share a key.
_ID_BITS = 32
_STREAM_BITS = 18


@dataclass(frozen=True)
class Sensor:
    name: str
    shape: tuple[int, ...]  # an image or grid is [channels, height, width]
    dtype: str = "float32"  # or uint8, for an image whose 255 stands for 1
    role: str = "plain"  # or goal, or entities for the rows of a BufferSensor

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        values = f"{'x'.join(map(str, self.shape))} value{'s' * (self.size != 1)}"
        return f"'{self.name}': {values}" if self.name else values


@dataclass(frozen=True)
class Spec:
    """A behaviour's sensors and actions."""

    sensors: tuple[Sensor, ...]
    continuous_actions: int
    discrete_branches: tuple[int, ...] = ()
    # The rest plays no part in learning. It is what an exported model must suit.
    package_version: str = field(default="", compare=False)  # of ML-Agents, as the player says
    # Each sensor's place in the player's order, if renaming has changed that since training began.
    sensor_places: tuple[int, ...] = field(default=(), compare=False)
    # Gymnasium's (low, high) for each action: a Box's bounds, None where it has none, or a
    # branch's first and last choice.
    action_bounds: tuple[tuple[float | None, float | None], ...] = field(default=(), compare=False)

    @property
    def branch_starts(self) -> list[int]:
        """Where each branch begins in a mask, or in a row of scores."""
        return list(itertools.accumulate(self.discrete_branches, initial=0))[:-1]

    def has_shapes_of(self, other: "Spec") -> bool:
        """Whether both have the same actions, and sensors of the same shapes in the same order."""
        return (
            [sensor.shape for sensor in self.sensors] == [sensor.shape for sensor in other.sensors]
            and self.continuous_actions == other.continuous_actions
            and self.discrete_branches == other.discrete_branches
        )

    def fits(self, other: "Spec") -> bool:
        """Whether one policy can serve both as they are. Names may differ, but not have moved."""
        if not self.has_shapes_of(other):
            return False
        own, others = ([sensor.name for sensor in spec.sensors] for spec in (self, other))
        return not any(a and a != b and a in others for a, b in zip(own, others, strict=True))

    def sensor_order(
        self, trained: "Spec", renamed: Mapping[str, str] = {}
    ) -> tuple[int, ...] | None:
        """Where each of a policy's sensors is among these, or None if the policy does not fit.

        Unity sorts sensors by name, so renaming one can move them all. They are matched by name,
        and what is left by shape. ``renamed`` maps old names to new ones.
        """
        shapes, old_shapes = (sorted(each.shape for each in s.sensors) for s in (self, trained))
        if shapes != old_shapes or replace(self, sensors=()) != replace(trained, sensors=()):
            return None
        names, free = {each.name for each in self.sensors}, dict(enumerate(self.sensors))
        old_names = {each.name for each in trained.sensors}
        is_pending = names != old_names >= renamed.keys()  # a run keeps those that it has applied
        order: dict[int, int] = {}
        for index, old in enumerate(trained.sensors):
            keeps_name = old.name in names and not (is_pending and old.name in renamed)
            name = old.name if keeps_name else renamed.get(old.name)
            for place, new in free.items():
                if name and (new.name, new.shape) == (name, old.shape):
                    order[index] = place
                    del free[place]
                    break
        for shape in sorted({each.shape for each in free.values()}):
            indices = [i for i, s in enumerate(trained.sensors) if s.shape == shape]
            indices = [index for index in indices if index not in order]
            places = [place for place, each in free.items() if each.shape == shape]
            gone, added = [trained.sensors[i].name for i in indices], [free[i].name for i in places]
            if len(places) > 1 and all(gone + added):  # old packages send no names
                raise InputError(
                    f"The policy was trained with the sensors {', '.join(map(repr, gone))}, and "
                    f"this scene has {', '.join(map(repr, added))}. They have the same shape, so "
                    "nothing tells which is which. Give the new name of each old one, as in "
                    f'--set "renamed_sensors={{{gone[0]}: {added[0]}}}".'
                )
            order |= zip(indices, places, strict=True)
        return tuple(order[index] for index in range(len(order)))

    def in_order(self, places: tuple[int, ...]) -> "Spec":
        """With its sensors in the order that ``sensor_order`` found."""
        if places == tuple(range(len(places))):
            return self
        return replace(self, sensors=tuple(self.sensors[i] for i in places), sensor_places=places)

    def stores_like(self, other: "Spec") -> bool:
        """Whether one replay can serve both: an image may come as bytes or as floats."""
        types, other_types = ([sensor.dtype for sensor in spec.sensors] for spec in (self, other))
        return self.fits(other) and types == other_types

    def read_as(self, trained: "Spec") -> "Spec":
        """With the roles that its sensors had when a policy's networks were made."""
        pairs = zip(self.sensors, trained.sensors, strict=True)
        return replace(self, sensors=tuple(replace(own, role=old.role) for own, old in pairs))

    def with_memory(self, size: int) -> "Spec":
        """An agent's memory, if it has any, travels and is stored as its last observation."""
        return replace(self, sensors=(*self.sensors, Sensor("memory", (size,)))) if size else self

    def __str__(self) -> str:
        """Such as: 1 sensor ('Eyes': 8 values) and 2 continuous actions"""
        parts = ["no sensors"]
        if count := len(self.sensors):
            parts = [f"{count} sensor{'s' * (count > 1)} ({', '.join(map(str, self.sensors))})"]
        if count := self.continuous_actions:
            parts.append(f"{count} continuous action{'s' * (count > 1)}")
        if count := len(self.discrete_branches):
            sizes = _listed(list(map(str, self.discrete_branches)))
            choices = f"{sizes} choice{'s' * (sizes != '1')}"
            parts.append(f"{count} discrete branch{'es' * (count > 1)} ({choices})")
        return _listed(parts if parts[1:] else [*parts, "no actions"])

    def to_dict(self) -> dict[str, Any]:
        for_export = {
            "package_version": self.package_version,
            "sensor_places": list(self.sensor_places),
            "action_bounds": list(map(list, self.action_bounds)),
        }
        return {
            "sensors": [asdict(sensor) | {"shape": list(sensor.shape)} for sensor in self.sensors],
            "continuous_actions": self.continuous_actions,
            "discrete_branches": list(self.discrete_branches),
        } | {key: value for key, value in for_export.items() if value}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Spec":
        sensors = (Sensor(**item | {"shape": tuple(item["shape"])}) for item in data["sensors"])
        return cls(
            tuple(sensors),
            data["continuous_actions"],
            tuple(data["discrete_branches"]),
            data.get("package_version", ""),
            tuple(data.get("sensor_places", ())),
            tuple(map(tuple, data.get("action_bounds", ()))),
        )


@dataclass(frozen=True, slots=True)
class Actions:
    continuous: np.ndarray  # [agents, continuous actions] float32; a pool clips to [-1, 1]
    discrete: np.ndarray  # [agents, branches] int64
    log_probabilities: np.ndarray | None = None  # [agents], for on-policy learning
    memory: np.ndarray | None = None  # [agents, memory size], for their next decisions

    def __len__(self) -> int:
        return len(self.continuous)

    def __getitem__(self, rows: slice | np.ndarray) -> "Actions":
        logs = None if self.log_probabilities is None else self.log_probabilities[rows]
        return Actions(self.continuous[rows], self.discrete[rows], logs)

    def __setitem__(self, rows: slice | np.ndarray, other: "Actions") -> None:
        self.continuous[rows], self.discrete[rows] = other.continuous, other.discrete

    @classmethod
    def zeros(cls, count: int, spec: Spec) -> "Actions":
        return cls(
            np.zeros((count, spec.continuous_actions), np.float32),
            np.zeros((count, len(spec.discrete_branches)), np.int64),
        )


@dataclass(frozen=True, slots=True)
class Steps:
    """One behaviour's entries from any number of workers, in the order they were sent.

    An entry either asks for a decision or ends an episode. A key can occur more than once, as when
    an agent ends and then decides. Action i answers the i-th entry that is not an ending.
    """

    keys: np.ndarray  # [entries] int64, see agent_keys
    observations: tuple[np.ndarray, ...]  # per sensor [entries, *shape]; final ones on endings
    rewards: np.ndarray  # [entries] float32, earned since the agent's previous entry
    ended: np.ndarray  # [entries] bool
    truncated: np.ndarray  # [entries] bool, an ending that a time limit caused
    forbidden: np.ndarray  # [entries, sum of branches] bool
    group_ids: np.ndarray  # [entries] int32, 0 for no group
    group_rewards: np.ndarray  # [entries] float32
    branch_rewards: np.ndarray | None = None  # [entries, branches], from Gymnasium only
    # [entries] bool, an ending whose mask is its final observation's. Unity sends no such mask.
    has_final_mask: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray) -> "Steps":
        arrays = {name: getattr(self, name) for name in self.__slots__}
        selected = {name: a[rows] for name, a in arrays.items() if isinstance(a, np.ndarray)}
        return Steps(observations=tuple(a[rows] for a in self.observations), **selected)

    @property
    def decision_count(self) -> int:
        return len(self.ended) - int(np.count_nonzero(self.ended))

    @classmethod
    def concatenate(cls, parts: Sequence["Steps"]) -> "Steps":
        """For Unity's steps, which have no branch rewards and no final masks."""
        if len(parts) == 1:
            return parts[0]
        by_sensor = zip(*(part.observations for part in parts), strict=True)
        return cls(
            keys=np.concatenate([part.keys for part in parts]),
            observations=tuple(np.concatenate(arrays) for arrays in by_sensor),
            rewards=np.concatenate([part.rewards for part in parts]),
            ended=np.concatenate([part.ended for part in parts]),
            truncated=np.concatenate([part.truncated for part in parts]),
            forbidden=np.concatenate([part.forbidden for part in parts]),
            group_ids=np.concatenate([part.group_ids for part in parts]),
            group_rewards=np.concatenate([part.group_rewards for part in parts]),
        )


class Statistic(NamedTuple):
    """A value that a scene reports through Unity's ``StatsRecorder``."""

    name: str
    value: float
    aggregation: Literal["mean", "latest", "sum", "histogram"]


def as_dtype(values: np.ndarray, dtype: str | np.dtype) -> np.ndarray:
    """A camera sends bytes, in which 255 stands for 1, or floats if its compression is off."""
    if values.dtype == dtype:
        return values
    if values.dtype == np.uint8:
        return values / np.float32(255)
    return np.rint(255 * values.clip(0, 1)).astype(np.uint8)


def _listed(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def agent_keys(worker: int | np.ndarray, stream: int, ids: np.ndarray) -> np.ndarray:
    prefix = ((worker << _STREAM_BITS) | stream % 2**_STREAM_BITS) << _ID_BITS
    return prefix | (ids.astype(np.int64, copy=False) & 2**_ID_BITS - 1)


def key_workers(keys: np.ndarray) -> np.ndarray:
    return keys >> (_ID_BITS + _STREAM_BITS)


def key_streams(keys: np.ndarray) -> np.ndarray:
    """With their workers, so that no two in a run are alike."""
    return keys >> _ID_BITS


def group_keys(keys: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """0 for an agent that is in no group."""
    return np.where(group_ids == 0, 0, key_streams(keys) << _ID_BITS | group_ids & 2**31 - 1)


def key_ids(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.int32)
