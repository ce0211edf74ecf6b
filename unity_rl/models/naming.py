"""Names for the inputs and outputs of layers, by which weights find their place in a changed scene.

A name says what a row or a column stands for, such as one value of a sensor in its newest frame, or
one choice of a branch. It is the same in the network that was trained and in the new one.
"""

import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from torch import nn

from unity_rl.errors import InputError
from unity_rl.models import mlagents
from unity_rl.models.critics import Critics, MLAgentsCritics, SignalHeads
from unity_rl.models.encoders import AnyImageEncoder, Encoder
from unity_rl.models.layers import MLP
from unity_rl.models.policy import Policy
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.models.value_networks import Critic, GroupCritic, MLAgentsGroupCritic
from unity_rl.types import Sensor, Spec

Name = tuple[Hashable, ...]

# Unity puts a stack's depth and a vector's length into the sensor's name.
_STACK = re.compile(r"^StackingSensor_size([1-9]\d{0,5})_")
_LENGTH = re.compile(r"_size\d+$")
_RAYS = re.compile(r"Ray(?![a-rt-z])|Raycast|(?<![A-Za-z])ray")  # as in RayPerceptionSensor
_PLACEHOLDER = re.compile(r"obs_\d+")  # the weights of mlagents-learn know no names


def match_sensors(old: Spec, new: Spec, renamed: Mapping[str, str]) -> dict[int, int]:
    """For each sensor of ``new`` that was trained with, its index in ``old``."""
    old_names, new_names = ({each.name for each in spec.sensors} for spec in (old, new))
    if new_names == old_names or renamed.keys() - old_names:  # a run keeps those that it applied
        renamed = {}

    def by_name(a: Sensor, b: Sensor) -> bool:
        return bool(b.name) and renamed.get(a.name, a.name) == b.name

    def by_stem(a: Sensor, b: Sensor) -> bool:
        return bool(b.name) and _stem(renamed.get(a.name, a.name)) == _stem(b.name)

    def by_shape(a: Sensor, b: Sensor) -> bool:
        return a.name not in renamed and a.shape == b.shape

    def by_kind(a: Sensor, b: Sensor) -> bool:
        return a.name not in renamed and (_is_unnamed(a) or not b.name)

    matches: dict[int, int] = {}
    for fits, index in itertools.product(
        (by_name, by_stem, by_shape, by_kind), range(len(old.sensors))
    ):
        left = {i: each for i, each in enumerate(old.sensors) if i not in matches.values()}
        if (sensor := left.get(index)) is None:
            continue
        free = {
            place: each
            for place, each in enumerate(new.sensors)
            if place not in matches and len(each.shape) == len(sensor.shape) and fits(sensor, each)
        }
        if free:
            rivals = [each for each in left.values() if fits(each, free[min(free)])]
            if fits in (by_shape, by_kind):
                _refuse_doubt(rivals, list(free.values()))
            matches[min(free)] = index
    return matches


def _refuse_doubt(gone: Sequence[Sensor], added: Sequence[Sensor]) -> None:
    """Sensors that have no names are taken in their order."""
    is_in_order = len(gone) == len(added) and all(map(_is_unnamed, gone))
    is_in_order |= not all(each.name for each in (*gone, *added))
    if len(gone) + len(added) > 2 and not is_in_order:
        then, now = (", ".join(repr(each.name) for each in side) for side in (gone, added))
        raise InputError(
            f"The policy was trained with {then}, and this scene has the sensors {now} instead. "
            "Nothing tells which is which. Give the new name of each old one, as in "
            f'--set "renamed_sensors={{{gone[0].name}: {added[0].name}}}". For one that is gone, '
            "give a name that no sensor has."
        )


def _stem(name: str) -> str:
    return _LENGTH.sub("", _STACK.sub("", name))


def _is_unnamed(sensor: Sensor) -> bool:
    return not sensor.name or bool(_PLACEHOLDER.fullmatch(sensor.name))


def count_frames(sensor: Sensor, now: Sensor | None = None) -> int:
    """How many observations Unity stacks in it. If it has no name, what it is ``now`` tells."""
    length = sensor.shape[0]
    if now and _is_unnamed(sensor) and (frames := count_frames(now)) > 1:
        frame = now.shape[0] // frames
        counts = [1] * (length == frame) + [frames, length // frame]
    else:
        counts = [int(each) for each in _STACK.findall(sensor.name)]
    return next((count for count in counts if count and length % count == 0), 1)


def frame_sizes(old: Sensor, new: Sensor) -> tuple[int, int]:
    return old.size // count_frames(old, new), new.size // count_frames(new)


def count_rays(old: Sensor, new: Sensor) -> int:
    """Of a ray sensor that has gained one tag, or else 0.

    Each of an odd number of rays gives a value for each tag, and two more. Rays come in pairs, so
    only tags can add an odd number of values.
    """
    before, now = frame_sizes(old, new)
    rays = now - before
    is_ray_sensor = len(new.shape) == 1 and _RAYS.search(new.name)
    fits = rays > 0 and rays % 2 and before % rays == 0 and before >= 2 * rays
    return rays if is_ray_sensor and fits else 0


def may_be_scrambled(old: Sensor, new: Sensor) -> bool:
    """Whether it changed its length, and may not have done so at its end."""
    before, now = frame_sizes(old, new)
    is_own = _stem(new.name) in ("", "VectorSensor")  # the user's script puts its values in order
    return len(new.shape) == 1 and before != now and not (is_own or count_rays(old, new))


class Names:
    """Those of one behaviour's networks. ``keys`` tell its sensors apart: a sensor that both
    networks have has the same number in both, and any other has a text. ``rays`` are by key."""

    def __init__(
        self,
        policy: Policy,
        spec: Spec,
        keys: Sequence[Hashable],
        frames: Sequence[int],
        rays: Mapping[Hashable, int],
    ) -> None:
        encoder, self._rays = policy.encoder, rays
        self._sensors = dict(zip(keys, zip(spec.sensors, frames, strict=True), strict=True))
        self.images = [keys[index] for index in encoder.images]
        self.lists = [keys[index] for index in encoder.lists]
        parts = {index: self.values(keys[index]) for index in encoder.vectors}
        self.vectors = _joined(parts.values())
        for index, layers in zip(encoder.images, encoder.image_encoders, strict=True):
            assert isinstance(layers, AnyImageEncoder)
            # Another size of picture, or other layers, give features that mean something else.
            shapes = [str(each.shape) for each in layers.parameters()][1:]
            parts[index] = _numbered(
                layers.size, keys[index], spec.sensors[index].shape[1:], *shapes
            )
        if isinstance(encoder, mlagents.SensorEncoder):
            parts = dict(sorted(parts.items()))
        self.context = _joined(parts.values())
        self.goals = _joined(self.context[columns] for columns in encoder.goal_columns)
        self.sensed = list(self.context)
        if isinstance(encoder, TracedEncoder):
            self.sensed = _numbered(encoder.size, "traced")
        if encoder.entities is not None:
            is_shared = any(isinstance(key, int) for key in self.lists)
            self.sensed += _numbered(encoder.entities.attention.size, "attention", is_shared)
        self.encoded = self.sensed + _numbered(encoder.size - len(self.sensed), "hyper")
        self.features = self.encoded + _numbered(policy.memory_size // 2, "memory")

        count, branches = range(spec.continuous_actions), enumerate(spec.discrete_branches)
        self.continuous: list[Name] = [("action", index) for index in count]
        self.choices: list[Name] = [("choice", b, i) for b, size in branches for i in range(size)]
        self.outputs = self.continuous + self.choices
        if policy.form == "squashed":
            self.outputs[len(count) : len(count)] = [("deviation", index) for index in count]

    def values(self, key: Hashable, axes: int | None = None) -> list[Name]:
        """Of a sensor, or of its first ``axes``. Frames lie along the first, the oldest first."""
        sensor, frames = self._sensors[key]
        first, *rest = sensor.shape[:axes]
        ranges: list[Iterable[Hashable]] = [range(first // frames), *map(range, rest)]
        if rays := self._rays.get(key):
            ranges = [range(rays), [*range(first // frames // rays - 2), "missed", "distance"]]
        return [(key, *place) for place in itertools.product(reversed(range(frames)), *ranges)]

    def row(self, key: Hashable) -> list[Name]:
        """Of a BufferSensor."""
        return [(key, column) for column in range(self._sensors[key][0].shape[1])]


Axis = Callable[[Names], list[Name]]


class Layout:
    """The named axes of new networks, and where their parts were in the trained ones.

    An axis without names must keep its width, or its layer starts afresh.
    """

    def __init__(self, old: Names, new: Names) -> None:
        self.inputs: dict[nn.Module, Axis] = {}
        self.outputs: dict[nn.Module, Axis] = {}
        self.old_places: dict[nn.Module, int | None] = {}  # of the parts that read one sensor
        self.silent: set[nn.Module] = set()  # they add to trained sums, so new ones start at zero
        self._old, self._new = old, new

    def add(self, key: str, network: nn.Module) -> None:
        """``key`` is the network's in a checkpoint."""
        takes_actions = key == "critics"
        for module in network.modules():
            match module:
                case Encoder():
                    self._add_encoder(module)
                case Policy():
                    self._add_policy(module)
                case mlagents.Body():
                    self._add_dense(
                        module.dense, lambda n: n.encoded + n.continuous * takes_actions
                    )
                case Critic():
                    self.inputs[_first(module[1])] = lambda n: n.features
                case GroupCritic() | MLAgentsGroupCritic():
                    self._add_group_critic(module)
                case Critics():
                    if not isinstance(module, MLAgentsCritics):
                        first = module.layers[0]
                        self.inputs[first] = lambda n: n.features + n.continuous * takes_actions
                    for head in module.heads if takes_actions else ():
                        self.outputs[head] = lambda n: n.choices or [("value",)]
                case SignalHeads() if module is network:  # of DQN or SoftQ
                    self.outputs |= dict.fromkeys(module.values(), lambda n: n.choices)

    def _add_policy(self, policy: Policy) -> None:
        self.outputs[policy.actor.head] = lambda n: n.outputs
        self.outputs[policy] = lambda n: n.continuous  # its log_deviations
        if policy.dense is not None:
            self._add_dense(policy.dense, lambda n: n.encoded)
            return
        self.inputs[_first(policy.actor)] = lambda n: n.features
        if policy.memory is not None:
            self.inputs[policy.memory.get_submodule("embedding")] = lambda n: n.encoded

    def _add_encoder(self, encoder: Encoder) -> None:
        self.inputs[encoder.normalizer] = lambda n: n.vectors
        for key, image in zip(self._new.images, encoder.image_encoders, strict=True):
            self._add_image(key, image)
        if (entities := encoder.entities) is not None:
            for name in "normalizers", "embeddings", "contexts":
                for key, part in zip(self._new.lists, getattr(entities, name, ()), strict=False):
                    self._add_entity_part(key, part, reads_rows=name != "contexts")
            if entities.context is not None:
                self.inputs[entities.context] = lambda n: n.context
                if self._old.lists:
                    self.silent |= set(getattr(entities, "contexts", [entities.context]))
        if encoder.hyper is not None:
            self.inputs[encoder.hyper.embedding] = lambda n: n.sensed
            self.inputs[encoder.hyper.code] = lambda n: n.goals
            for key, gains in zip(self._new.images, encoder.gains, strict=True):
                self.old_places[gains] = _place(key, self._old.images)
                self.inputs[gains] = lambda n: n.goals
                if key in self._old.images:
                    self.silent.add(gains)

    def _add_image(self, key: Hashable, image: nn.Module) -> None:
        self.old_places[image] = _place(key, self._old.images)
        first = next(each for each in image.modules() if isinstance(each, nn.Conv2d | nn.Linear))
        self.inputs[first] = lambda n: n.values(key, 1 if isinstance(first, nn.Conv2d) else None)
        if isinstance(image.background, nn.Module):
            self.outputs[image.background] = lambda n: n.values(key, 1)

    def _add_entity_part(self, key: Hashable, part: nn.Module, reads_rows: bool) -> None:
        self.old_places[part] = _place(key, self._old.lists)
        if reads_rows:
            self.inputs[part] = lambda n: n.row(key)

    def _add_dense(self, dense: mlagents.DenseLayers, inputs: Axis) -> None:
        if dense.layers:
            self.inputs[dense.layers[0]] = inputs
        if (hyper := dense.hyper) is not None:
            self.inputs[hyper.code.layers[0]] = lambda n: n.goals
            if not dense.layers:  # it has a row for each weight of the layer that it makes
                units = _numbered(hyper.outputs, "unit")
                self.outputs[hyper.matrix] = lambda n: list(itertools.product(inputs(n), units))

    def _add_group_critic(self, critic: GroupCritic | MLAgentsGroupCritic) -> None:
        def seen(names: Names) -> list[Name]:
            return names.features if isinstance(critic, GroupCritic) else names.encoded

        self.inputs[_first(critic.observer)] = seen
        self.inputs[_first(critic.actor)] = lambda n: seen(n) + n.continuous + n.choices


def _first(network: nn.Module) -> nn.Module:
    return [*network.layers, network.head][0] if isinstance(network, MLP) else network


def _place(key: Hashable, keys: list[Hashable]) -> int | None:
    return keys.index(key) if key in keys else None


def _numbered(count: int, *what: Hashable) -> list[Name]:
    """Learned features, which mean something else once there are more or fewer."""
    return [(*what, count, index) for index in range(count)]


def _joined(parts: Iterable[list[Name]]) -> list[Name]:
    return list(itertools.chain.from_iterable(parts))
