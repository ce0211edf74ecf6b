"""What the training loop needs from an algorithm, and the bookkeeping that all of them share.

No learning rule lives here. Each algorithm's file holds all of its own.
"""

import dataclasses
import json
import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.cloning import Cloning
from unity_rl.buffers.capacity import MemoryBudget, Need, observation_bytes
from unity_rl.models.layers import are_long
from unity_rl.models.optimizers import Optimizer
from unity_rl.models.policy import Policy
from unity_rl.rewards.mixing import RewardSignals, reward_tag
from unity_rl.rewards.scaling import RewardHistory, RewardScaler
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import (
    BuiltInSettings,
    LearningSettings,
    OffPolicySettings,
    WarmupSettings,
)
from unity_rl.tape import FastStep, Inputs, Result
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class UpdateSchedule:
    """Counts updates per transition, so that adding workers does not change the algorithm."""

    def __init__(self, steps_per_update: float, warmup: WarmupSettings) -> None:
        self._steps_per_update = steps_per_update
        self._warmup = warmup
        self._transitions = 0
        self._owed = 0.0

    def add(self, transitions: int, can_update: bool) -> None:
        """Nothing is owed for transitions that came too early, so there is no catching up."""
        in_warmup = min(max(self._warmup.steps - self._transitions, 0), transitions)
        self._transitions += transitions
        if can_update:
            self._owed += in_warmup / (self._warmup.steps_per_update or math.inf)
            self._owed += (transitions - in_warmup) / self._steps_per_update

    def take(self) -> int:
        due = int(self._owed + 1e-9)  # ten tenths fall just short of 1
        self._owed -= due
        return due

    def state_dict(self) -> dict[str, Any]:
        return {"transitions": self._transitions, "owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._transitions, self._owed = state["transitions"], state["owed"]


class Averages:
    """Sums on the device, so that no update waits for a GPU to hand back a number."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], tuple[Tensor, int]] = {}  # by the tags reported together

    def add(self, values: dict[str, Tensor]) -> None:
        stacked = torch.stack(list(values.values())).detach()
        total, count = self._sums.get(tuple(values), (None, 0))
        self._sums[tuple(values)] = stacked if total is None else total + stacked, count + 1

    def take(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for tags, (totals, count) in self._sums.items():
            for tag, total in zip(tags, totals.tolist(), strict=True):
                sums[tag] += total
                counts[tag] += count
        self._sums.clear()
        return {tag: total / counts[tag] for tag, total in sums.items()}


# An update's peak, over what its forward passes keep for the backward one. Recording a tape holds
# on to every intermediate result.
_EAGER_PEAK, _TAPE_PEAK = 2, 5
_HEADS_WITH_REPLAY = 3  # twin critics and their targets, which share the policy's encoder
_COPIES_OF_WEIGHTS = 8  # with Adam's two averages, gradients, and what a checkpoint copies
_COPIES_OF_OBSERVATIONS = 4  # before and after the step, as drawn and as gathered for teammates


def with_filled_slots(spec: Spec, lists: Sequence[int], seen: Sequence[np.ndarray]) -> Spec:
    """With lists as long as these are on average, or of one slot if none has been seen."""
    sensors = list(spec.sensors)
    for index in lists:
        slots = math.ceil(seen[index].any(axis=2).sum(axis=1).mean()) if seen else 1
        shape = max(slots, 1), sensors[index].shape[1]
        sensors[index] = dataclasses.replace(sensors[index], shape=shape)
    return dataclasses.replace(spec, sensors=tuple(sensors))


def network_needs(
    policy: Policy, spec: Spec, settings: LearningSettings, passes: int, tape: bool
) -> list[Need]:
    """``passes`` is how many networks of about the policy's size an update runs for each row."""
    kept, weights = 0.0, 0
    if not policy.temperature.is_cuda:  # or both are in the GPU's memory
        rows = [torch.from_numpy(np.ones((2, *each.shape), each.dtype)) for each in spec.sensors]
        is_taped = tape and not are_long([rows[index] for index in policy.encoder.lists])
        features = torch.zeros(2, policy.feature_size)
        heads = _HEADS_WITH_REPLAY if isinstance(settings, OffPolicySettings) else 1
        kept = _kept_bytes(policy, lambda: policy.encode(rows))
        kept += heads * _kept_bytes(policy, lambda: policy(features))
        kept *= (_TAPE_PEAK if is_taped else _EAGER_PEAK) / len(features)
        weights = sum(each.nbytes for each in policy.parameters())
    row = _COPIES_OF_OBSERVATIONS * observation_bytes(spec)
    networks, size = 2 + len(settings.signals), settings.batch_size
    needs = [
        Need("the networks", _COPIES_OF_WEIGHTS * networks * weights, "hidden_sizes"),
        Need("the updates", int(size * (row + passes * kept)), "batch_size", size),
    ]
    cloning = settings.cloning if isinstance(settings, BuiltInSettings) else None
    if cloning and (size := cloning.batch_size or 0) > settings.batch_size:
        needs.append(Need("the cloning", int(size * (row + kept)), "cloning.batch_size", size))
    return needs


def _kept_bytes(policy: Policy, forward: Callable[[], object]) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        forward()
    weights = {each.untyped_storage().data_ptr() for each in policy.parameters()}
    return sum(size for place, size in sizes.items() if place not in weights)


VALUE_TAG = "Policy/Extrinsic Value"
ENTROPY_TAG = "Policy/Entropy"
CRITIC_LOSS_TAGS = tuple(f"Losses/{each} Loss" for each in ("Value", "Baseline", "Q1", "Q2"))
_OPTIONAL = ("signals", "cloning")
BATCHES_OF_MANY_STEPS = 16  # normalisers take a rollout or a recording in so many parts
RECORDED_STEPS_AT_ONCE = 256
_MOST_WARNINGS = 5

# From row numbers of replay, to the saved parts that hold them, each with its first number.
RowReader = Callable[[range], Iterable[tuple[int, Mapping[str, np.ndarray]]]]


@dataclasses.dataclass(frozen=True)
class Context:
    spec: Spec
    device: torch.device
    max_steps: int  # where schedules end
    replay_seed: int
    warmup_seed: int
    noise_seed: int
    budget: MemoryBudget | None = None  # which the scene's behaviours share
    mlagents_logs: bool = False  # whether metrics are in the units that mlagents-learn reports
    tape: bool = False
    recordings: Recordings = dataclasses.field(default_factory=Recordings)
    behavior: str = ""  # for messages


class Algorithm(ABC):
    continuous: ClassVar[bool]
    discrete: ClassVar[bool]
    on_policy: ClassVar[bool] = False

    def __init__(self, context: Context, settings: LearningSettings) -> None:
        self.context = context
        self.policy = self.make_policy(context.spec, settings).to(context.device)
        self.fast_step = FastStep(context.tape)
        self.policy.fast_step = FastStep(context.tape)
        self.reward_scaler = RewardScaler(settings)
        self.reward_history = RewardHistory()
        self.averages = Averages()
        self.transitions = 0
        self.episodes = 0
        self.updates = 0
        self._last_reported = 0, 0  # transitions and episodes, when signals' rewards last were
        self._is_loaded = False
        self._learning_settings = settings
        self._has_seen_steps = False
        self._is_on_cpu = context.device.type == "cpu"
        self._has_schedule = settings.learning_rate_schedule != "constant"
        self._loaded_rewards: dict[str, Any] = {}  # the scaler's state, as it was loaded
        self._warnings = 0
        self._recordings = {
            name: context.recordings.load(each, context.spec)
            for name, each in settings.recordings.items()
        }
        self.claim_memory()
        self.signals = self.cloning = None
        if settings.signals:
            self.signals = RewardSignals(
                context.spec, self.policy, settings, context.recordings, context.tape
            )
        if isinstance(settings, BuiltInSettings) and settings.cloning:
            self.cloning = Cloning(
                self.policy, self._recordings["cloning"], settings.cloning, settings, context.tape
            )

    @staticmethod
    @abstractmethod
    def make_policy(spec: Spec, settings: Any) -> Policy: ...

    @classmethod
    def evaluation_controller(cls, policy: Policy, settings: Any, seed: int) -> Controller:
        return Controller(policy, explore=False)

    @abstractmethod
    def controller(self) -> Controller:
        """How to act while training."""

    def claim_memory(self, first: Transitions | None = None) -> None:
        """Refuses a run that cannot fit. Only its ``first`` steps show how full its lists are, and
        how large its groups."""
        context, policy, settings = self.context, self.policy, self._learning_settings
        if context.budget:
            seen = first.observations if first else ()
            spec = with_filled_slots(context.spec, policy.encoder.lists, seen)
            spec, passes = spec.with_memory(policy.memory_size), self.passes_per_row(first)
            needs = network_needs(policy, spec, settings, passes, context.tape)
            context.budget.claim(context.behavior, needs + self.storage_needs(spec, settings))

    def passes_per_row(self, first: Transitions | None) -> int:
        """Through a network of about the policy's size, in one update."""
        return 2

    def storage_needs(self, spec: Spec, settings: Any) -> list[Need]:
        """It is first called before a subclass is set up."""
        return []

    def study_recordings(self) -> None:
        """Call before the first step, once any checkpoint is loaded."""
        if self._is_loaded:  # both of these would change how the loaded policy plays
            if self.cloning and self.cloning.settings.initial_updates and not self.transitions:
                logger.info("Skipping cloning.initial_updates, to keep the weights that it loaded.")
            return
        for recorded in {id(each): each for each in self._recordings.values()}.values():
            # Shuffled, since a goal may last one episode.
            rows = np.random.default_rng(0).permutation(len(recorded))
            parts = max(BATCHES_OF_MANY_STEPS, len(rows) // RECORDED_STEPS_AT_ONCE)
            for part in np.array_split(rows, parts):
                self.update_normalizers(recorded.observations(part, self.policy.encoder.images))
        if self.cloning:
            self.clone(self.cloning.settings.initial_updates)

    def clone(self, updates: int) -> None:
        if self.cloning and (metrics := self.cloning.run(updates, self.transitions)):
            self.averages.add(metrics)

    def observe(self, transitions: Transitions) -> None:
        endings = int(np.count_nonzero(transitions.terminated | transitions.truncated))
        if self.context.budget:
            self.context.budget.check_container()
        if len(transitions):
            if not self._has_seen_steps:
                self._has_seen_steps = True
                self.claim_memory(transitions)
            self._check_rewards(self.rewards_of(transitions), endings)
        self.store(transitions)
        self.transitions += len(transitions)
        self.episodes += endings
        self.follow_schedules()

    def rewards_of(self, transitions: Transitions) -> np.ndarray:
        """Those that it learns from, in the scene's units."""
        return transitions.rewards

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> None:
        for index, (column, value) in self.policy.encoder.observe(observations).items():
            name = self.context.spec.sensors[index].name
            self._warn_of_outlier(f"observation {index} ('{name}') is {value:g} at index {column}")

    def value_layers(self) -> list[nn.Module]:
        """The last layers of its critics and their targets."""
        return []

    @torch.no_grad()
    def rescale_values(self, ratio: float) -> None:
        for layer in self.value_layers():
            for parameter in layer.parameters():
                parameter.mul_(ratio)
        for part in vars(self).values():
            if isinstance(part, Optimizer):  # it remembers the size of the old units' gradients
                part.reset()

    def follow_reward_units(self, ratio: float) -> None:
        """The scene pays ``ratio`` times what it did when the loaded checkpoint was saved."""
        logger.warning(
            "Behaviour '%s' now gets rewards about %.2g times as large as when its checkpoint was "
            "saved, so training goes on in the new units.",
            *(self.context.behavior, ratio),
        )
        self.reward_scaler.change_units(self._loaded_rewards, ratio)

    @abstractmethod
    def store(self, transitions: Transitions) -> None: ...

    @abstractmethod
    def update(self) -> None:
        """Run the gradient steps that are owed, if any."""

    def repeat(self, learn: Callable[[Inputs], Result], batch: Inputs, key: Hashable) -> Result:
        """One gradient step, by the rules of ``FastStep``."""
        return self.policy.encoder.repeat(self.fast_step, learn, batch, key)

    @abstractmethod
    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor | None:
        """[batch], in scaled rewards, if it has a critic that can say."""

    @torch.no_grad()
    def estimate_values(
        self, observations: Sequence[np.ndarray], forbidden: np.ndarray
    ) -> np.ndarray | None:
        """[batch], in the scene's rewards. Asking changes nothing, random state included."""
        device = self.context.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            values = self.state_values(list(map(self.tensor, observations)), self.tensor(forbidden))
        if values is None:
            return None
        return values.cpu().numpy().astype(np.float64) / self.reward_scaler.scale

    @property
    def steps_until_update(self) -> int | None:
        """If it learns from whole rollouts."""
        return None

    @property
    def progress(self) -> float:
        return min(self.transitions / self.context.max_steps, 1.0)

    def follow_schedules(self) -> None:
        if self._has_schedule:
            for part in vars(self).values():
                if isinstance(part, Optimizer):
                    part.follow_schedule(self.progress)

    def tensor(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._is_on_cpu else tensor.to(self.context.device)

    def metrics(self) -> dict[str, float]:
        """Means since the last call, by TensorBoard tag."""
        metrics = self.averages.take()
        if VALUE_TAG in metrics:
            metrics[VALUE_TAG] /= self.reward_scaler.scale
        if self.context.mlagents_logs:
            metrics |= self._in_mlagents_units(metrics)
        parts = vars(self)
        if optimizer := parts.get("actor_optimizer") or parts.get("optimizer"):
            metrics["Policy/Learning Rate"] = optimizer.learning_rate
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The counters, and every attribute that has a ``state_dict``: tensors and plain data."""
        counters = {name: getattr(self, name) for name in ("transitions", "episodes", "updates")}
        return counters | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():  # the optional ones may have been added since
            part.load_state_dict(state.get(name, {}) if name in _OPTIONAL else state[name])
        self.transitions, self.episodes = state["transitions"], state["episodes"]
        self.updates = state["updates"]
        self._finish_loading(state)
        self._last_reported = self.transitions, self.episodes
        self.follow_schedules()

    def load_weights(self, state: dict[str, Any]) -> None:
        """Another run's networks and normalisers, without its optimisers, schedules or counters."""
        for name, part in self._parts().items():
            if not isinstance(part, Optimizer | UpdateSchedule) and name not in _OPTIONAL:
                part.load_state_dict(state[name])
        self._finish_loading(state)

    def random_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"torch": torch.get_rng_state()}
        if self.context.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.context.device)
        for name, generator in self._generators().items():
            state[name] = json.dumps(generator.bit_generator.state)  # it holds 128-bit numbers
        return state

    def load_random_state(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        if self.context.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.context.device)
        for name, generator in self._generators().items():
            generator.bit_generator.state = json.loads(state[name])

    @abstractmethod
    def experience_state(self) -> dict[str, Any]:
        """What a checkpoint holds of the experience that is still to be learned from.

        Nothing large is copied, and training does not change what is returned.
        """

    @abstractmethod
    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        """Call after ``load_state_dict``. Returns how many stored steps could not be read."""

    def release_experience(self) -> None:  # noqa: B027
        """After the last save, so that reading that checkpoint back finds room."""

    def _finish_loading(self, state: dict[str, Any]) -> None:
        """The critics learned under the checkpoint's ``reward_scale`` and ``normalize_rewards``."""
        self._is_loaded, self._loaded_rewards = True, self.reward_scaler.state_dict()
        if (ratio := self.reward_scaler.ratio_to(state["reward_scaler"])) != 1:
            self.rescale_values(ratio)

    def _check_rewards(self, rewards: np.ndarray, endings: int) -> None:
        if outlier := self.reward_scaler.update_limit(rewards):
            self._warn_of_outlier(f"a reward is {outlier.value:g}")
        sizes = np.minimum(np.abs(rewards), self.reward_scaler.limit, dtype=np.float64)
        if ratio := self.reward_history.add(sizes, endings):
            self.follow_reward_units(ratio)

    def _warn_of_outlier(self, what: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            logger.warning(
                "Behaviour '%s': %s, far beyond its usual size. Training limits its effect unless "
                "it keeps occurring. If it is not meant, look for a division by a tiny number or "
                "unstable physics where the scene computes it.",
                *(self.context.behavior, what),
            )

    def _in_mlagents_units(self, metrics: dict[str, float]) -> dict[str, float]:
        """It never scales rewards, and it sums a signal's rewards over each episode."""
        converted = {
            tag: metrics[tag] / self.reward_scaler.scale**2
            for tag in CRITIC_LOSS_TAGS
            if tag in metrics
        }
        tags = metrics.keys() & map(reward_tag, self.signals.signals if self.signals else ())
        if tags:
            steps, episodes = np.subtract((self.transitions, self.episodes), self._last_reported)
            if episodes:
                self._last_reported = self.transitions, self.episodes
            converted |= {tag: metrics[tag] * float(steps / max(episodes, 1)) for tag in tags}
        return converted

    def _generators(self) -> dict[str, np.random.Generator]:
        found = {name: getattr(part, "random", None) for name, part in vars(self).items()}
        return {name: each for name, each in found.items() if isinstance(each, np.random.Generator)}

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if hasattr(part, "state_dict")}
