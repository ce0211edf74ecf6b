"""What the training loop needs from an algorithm, and the bookkeeping that all of them share.

No learning rule lives here. Each algorithm's file holds all of its own.
"""

import dataclasses
import json
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from unity_rl.algorithms.cloning import Cloning
from unity_rl.buffers.capacity import MemoryBudget, Need
from unity_rl.buffers.replay import SavedRows
from unity_rl.models.memory_use import network_needs, with_filled_slots
from unity_rl.models.normalizers import BACKGROUND_BATCHES, NORMALIZER_BATCHES
from unity_rl.models.optimizers import Optimizer, WeightAverage
from unity_rl.models.policy import Policy
from unity_rl.models.traced_encoder import TracedEncoder
from unity_rl.rewards.episodes import EpisodeRewards
from unity_rl.rewards.mixing import RewardSignals
from unity_rl.rewards.scaling import RewardHistory, RewardScaler
from unity_rl.rewards.signals import Batch
from unity_rl.rewards.streams import reward_streams, reward_tag
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import BuiltInSettings, LearningSettings
from unity_rl.tape import FastStep, Inputs, Result
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

ENTROPY_TAG = "Policy/Entropy"
CRITIC_LOSS_TAGS = tuple(f"Losses/{each} Loss" for each in ("Value", "Baseline", "Q1", "Q2"))
RECORDED_STEPS_AT_ONCE = 256
_MOST_WARNINGS = 5

RowReader = Callable[[range], SavedRows]  # reads those rows of replay from a run's files


class Saved(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> object: ...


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


@dataclasses.dataclass(frozen=True)
class Context:
    """What an algorithm is told about its behaviour and its run."""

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
    encoder_weights: Mapping[str, Tensor] | None = None  # the first ones of a user's encoder


class Algorithm(ABC):
    """The loop calls ``observe`` with each round of decisions, and then ``update``.

    A subclass names what it saves with ``networks``, ``generators`` and ``add_optimizer``.
    Their keys are those of the checkpoint, so they never change.
    """

    continuous: ClassVar[bool]  # the kinds of action that it can learn
    discrete: ClassVar[bool]
    on_policy: ClassVar[bool] = False
    stochastic: ClassVar[bool] = False  # whether its policy can draw actions by chance

    def __init__(self, context: Context, settings: LearningSettings) -> None:
        self.context = context
        self.settings = settings
        self.policy = self.make_policy(context.spec, settings).to(context.device)
        if isinstance(self.policy.encoder, TracedEncoder):  # before critics and signals copy it
            self.policy.encoder.module.load_state_dict(context.encoder_weights or {})
        self.fast_step = FastStep(context.tape)
        self.policy.fast_step = FastStep(context.tape)
        self._average = WeightAverage(self.policy, settings.weight_averaging)
        self.streams = reward_streams(settings)
        self.reward_scaler = RewardScaler(settings)
        self.reward_history = RewardHistory()
        self.averages = Averages()
        self.networks: dict[str, Saved] = {"policy": self.policy}
        self.optimizers: dict[str, Optimizer] = {}
        # Those networks and optimisers that belong to a signal's head. A checkpoint may lack them.
        self.signal_parts: dict[str, Saved] = {}
        self.generators: dict[str, np.random.Generator] = {}
        self.transitions = 0
        self.episodes = 0
        self.updates = 0
        self._is_loaded = False
        self._has_seen_steps = False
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
        self._episode_rewards = None
        if context.mlagents_logs and (self.signals or settings.name == "poca"):
            self._episode_rewards = EpisodeRewards(self.signals, settings, context.device)
        if isinstance(settings, BuiltInSettings) and settings.cloning:
            self.cloning = Cloning(
                self.policy, self._recordings["cloning"], settings.cloning, settings, context.tape
            )

    # What each algorithm provides.

    @staticmethod
    @abstractmethod
    def make_policy(spec: Spec, settings: Any) -> Policy: ...

    def controller(self) -> Controller:
        """How to act while training. By default, actions are drawn from the policy."""
        return Controller(self.policy, explore=True)

    @classmethod
    def evaluation_controller(cls, policy: Policy, settings: Any, seed: int) -> Controller:
        return Controller(policy, explore=False)

    @abstractmethod
    def store(self, transitions: Transitions) -> None: ...

    @abstractmethod
    def update(self) -> None:
        """Run the gradient steps that are due, if any."""

    @property
    def steps_until_update(self) -> int | None:
        """If it learns from whole rollouts."""
        return None

    def rewards_of(self, transitions: Transitions) -> np.ndarray:
        """Those that it learns from, in the scene's units."""
        return transitions.rewards

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor | None:
        """[batch], in scaled rewards, if it has a critic that can say."""
        return None

    def value_layers(self) -> list[nn.Module]:
        """The last layers of its critics and their targets."""
        return []

    def follow_reward_scale(self, previous: float) -> None:  # noqa: B027
        """The scale of rewards may have moved from this."""

    def passes_per_row(self, first: Transitions | None) -> int:
        """Through a network of about the policy's size, in one update."""
        return 2

    def storage_needs(self, spec: Spec) -> list[Need]:
        """The memory of its buffer. This is first called before a subclass is set up."""
        return []

    def experience_state(self) -> dict[str, Any]:
        """What a checkpoint holds of the experience that is still to be learned from.

        Nothing large is copied, and training does not change what is returned.
        """
        return {}

    def load_experience(self, state: dict[str, Any] | None, read_rows: RowReader) -> int:
        """Call after ``load_state_dict``. Returns how many stored steps could not be read."""
        return 0

    def release_experience(self) -> None:  # noqa: B027
        """After the last save, so that reading that checkpoint back finds room."""

    # What the loop calls.

    def learn_from_recordings(self) -> None:
        """Call before the first step, once any checkpoint is loaded."""
        if self._is_loaded:  # normalising and cloning would change how the loaded policy plays
            if self.cloning and self.cloning.settings.initial_updates and not self.transitions:
                logger.info(
                    "Skipping cloning.initial_updates, since those updates would overwrite what "
                    "the loaded policy has learned."
                )
            return
        encoder = self.policy.encoder
        for recorded in {id(each): each for each in self._recordings.values()}.values():
            # Shuffled, since a goal may last one episode.
            rows = np.random.default_rng(0).permutation(len(recorded))
            if encoder.images:  # a few are enough, and the loop below leaves them undecoded
                for row in np.resize(rows, (BACKGROUND_BATCHES, 1)):
                    encoder.update_backgrounds(recorded.observations(row))
            parts = max(NORMALIZER_BATCHES, len(rows) // RECORDED_STEPS_AT_ONCE)
            for part in np.array_split(rows, parts):
                self.update_normalizers(recorded.observations(part, encoder.images))
        if self.cloning:
            self.run_cloning(self.cloning.settings.initial_updates)

    def observe(self, transitions: Transitions) -> None:
        self._average.follow(self.updates)
        endings = int(np.count_nonzero(transitions.terminated | transitions.truncated))
        if self.context.budget:
            self.context.budget.check_container()
        if len(transitions):
            if not self._has_seen_steps:
                self._has_seen_steps = True
                self.claim_memory(transitions)
            self._check_rewards(self.rewards_of(transitions), endings)
        self.store(transitions)
        if self._episode_rewards:
            left = self.steps_until_update
            self._episode_rewards.add(transitions, is_update_due=left is not None and left <= 0)
        self.transitions += len(transitions)
        self.episodes += endings
        self.follow_schedules()

    @torch.no_grad()
    def estimate_values(
        self, observations: Sequence[np.ndarray], forbidden: np.ndarray
    ) -> np.ndarray | None:
        """[batch], in the scene's rewards. Asking changes nothing, random state included."""
        device = self.context.device
        gpus = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(gpus, device_type=device.type):
            values = self.state_values(list(map(self.tensor, observations)), self.tensor(forbidden))
        if values is None:
            return None
        return values.cpu().numpy().astype(np.float64) / self.reward_scaler.scale

    def metrics(self) -> dict[str, float]:
        """Means since the last call, by TensorBoard tag."""
        metrics = self.averages.take()
        for tag in metrics.keys() & (stream.tag("Value") for stream in self.streams):
            metrics[tag] /= self.reward_scaler.scale
        if self.context.mlagents_logs:
            metrics |= self._in_mlagents_units(metrics)
        if self._episode_rewards:
            metrics |= self._episode_rewards.take()
        if optimizer := self.optimizers.get("actor_optimizer") or self.optimizers.get("optimizer"):
            metrics["Policy/Learning Rate"] = optimizer.learning_rate
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data. Its policy is the averaged one, which is what ships."""
        parts = {**self._learned_parts(), **self.optimizers, **self._optional_parts()}
        state = {
            "transitions": self.transitions,
            "episodes": self.episodes,
            "updates": self.updates,
        } | {key: part.state_dict() for key, part in parts.items()}
        state["policy"] = self.averaged_state()
        if last_weights := self._average.last_weights():
            state["last_weights"] = last_weights
        return state

    def averaged_state(self) -> dict[str, Any]:
        self._average.follow(self.updates)
        return self._average.averaged_state()

    def averaged_policy(self) -> Policy:
        """A copy, for playing without learning."""
        policy = self.policy.replica()
        policy.load_state_dict(self.averaged_state())
        return policy

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self._with_new_heads(state)
        for key, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[key])
        for key, part in self._optional_parts().items():  # they may have been turned on since
            part.load_state_dict(state.get(key, {}))
        self.transitions, self.episodes = state["transitions"], state["episodes"]
        self.updates = state["updates"]
        self._load_learned_parts(state, state.get("last_weights", {}))
        self.follow_schedules()

    def load_weights(self, state: dict[str, Any]) -> None:
        """Another run's networks and normalisers, without its optimisers, schedules or counters."""
        self._load_learned_parts(self._with_new_heads(state), {})
        if self.signals:
            self.signals.load_weights(state.get("signals", {}))

    def load_mlagents(self, modules: Mapping[str, Any]) -> None:
        """The networks in a checkpoint of mlagents-learn, which is a dict of state dicts.

        This loads the policy. An algorithm extends it to load its critics.
        """
        self.policy.load_mlagents(modules["Policy"])
        if self.signals:
            self.signals.load_mlagents(modules)
        self._is_loaded, self._loaded_rewards = True, self.reward_scaler.state_dict()

    def random_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"torch": torch.get_rng_state()}
        if (device := self.context.device).type != "cpu":
            state[device.type] = torch.get_device_module(device).get_rng_state(device)
        for key, generator in self.generators.items():
            state[key] = json.dumps(generator.bit_generator.state)  # it holds 128-bit numbers
        return state

    def load_random_state(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        if (device := self.context.device).type in state:
            torch.get_device_module(device).set_rng_state(state[device.type], device)
        for key, generator in self.generators.items():
            generator.bit_generator.state = json.loads(state[key])

    # What the algorithms share.

    @property
    def progress(self) -> float:
        return min(self.transitions / self.context.max_steps, 1.0)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.context.device)

    def add_optimizer(
        self, key: str, parameters: Iterable[Tensor], rate: float, weight_decay: float = 0.0
    ) -> Optimizer:
        """One that is saved under that key, and follows the learning rate's schedule."""
        self.optimizers[key] = Optimizer(parameters, self.settings, rate, weight_decay)
        return self.optimizers[key]

    def add_head_optimizers(
        self, key: str, heads: nn.ModuleDict, rate: float, weight_decay: float = 0.0
    ) -> list[Optimizer]:
        """One for each signal's head, since an optimiser's averages are stored without names."""
        added = {
            f"{name}_{key}": self.add_optimizer(
                f"{name}_{key}", head.parameters(), rate, weight_decay
            )
            for name, head in heads.items()
        }
        self.signal_parts |= added
        return list(added.values())

    def run_step(self, learn: Callable[[Inputs], Result], batch: Inputs) -> Result:
        """``learn(batch)``, by the rules of ``FastStep``."""
        return self.policy.encoder.run_step(self.fast_step, learn, batch)

    def follow_schedules(self) -> None:
        if self.settings.learning_rate_schedule != "constant":
            for optimizer in self.optimizers.values():
                optimizer.follow_schedule(self.progress)

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> None:
        if self.signals:
            self.signals.update_normalizers(observations)
        for index, (column, value) in self.policy.encoder.update_normalizers(observations).items():
            name = self.context.spec.sensors[index].name
            self._warn_of_outlier(f"observation {index} ('{name}') is {value:g} at index {column}")

    def stream_rewards(self, batch: Batch) -> np.ndarray:
        """[streams, batch], what the reward signals give to each, before ``scale``."""
        assert self.signals is not None
        rewards = self.signals.compute_rewards(batch)
        if not self._episode_rewards:
            sizes = {reward_tag(name): np.abs(each).mean() for name, each in rewards.items()}
            self.averages.add({tag: torch.tensor(size) for tag, size in sizes.items()})
        own = [rewards.pop(stream.name) for stream in self.streams[1:]]
        return np.stack([sum(rewards.values(), np.zeros(len(batch.forbidden), np.float32)), *own])

    def run_cloning(self, updates: int) -> None:
        if self.cloning and (metrics := self.cloning.run(updates, self.transitions)):
            self.averages.add(metrics)

    def claim_memory(self, first: Transitions | None = None) -> None:
        """Refuses a run that cannot fit. Only its ``first`` steps show how full its lists are, and
        how large its groups."""
        context, policy = self.context, self.policy
        if context.budget:
            seen = first.observations if first else ()
            spec = with_filled_slots(context.spec, policy.encoder.lists, seen)
            spec, passes = spec.with_memory(policy.memory_size), self.passes_per_row(first)
            needs = network_needs(policy, spec, self.settings, passes, context.tape)
            context.budget.claim(context.behavior, needs + self.storage_needs(spec))

    @torch.no_grad()
    def multiply_values(self, ratio: float) -> None:
        for layer in self.value_layers():
            for parameter in layer.parameters():
                parameter.mul_(ratio)

    def rescale_values(self, ratio: float) -> None:
        self.multiply_values(ratio)
        if self.settings.policy_is_critic:
            self._average.restart()
        for optimizer in self.optimizers.values():  # they hold the old units' gradients
            optimizer.reset()

    def follow_reward_units(self, ratio: float) -> None:
        """The scene's rewards are ``ratio`` times what they were when the checkpoint was saved."""
        logger.warning(
            "Behaviour '%s' now gets rewards about %.2g times as large as when its checkpoint was "
            "saved. Training adjusts to the new size. If you did not mean to change the rewards, "
            "check where the scene gives them.",
            *(self.context.behavior, ratio),
        )
        self.reward_scaler.change_units(self._loaded_rewards, ratio)

    def _learned_parts(self) -> dict[str, Saved]:
        rewards: dict[str, Saved] = {
            "reward_scaler": self.reward_scaler,
            "reward_history": self.reward_history,
        }
        return self.networks | rewards

    def _optional_parts(self) -> dict[str, Saved]:
        parts: dict[str, Saved | None] = {"signals": self.signals, "cloning": self.cloning}
        return {key: part for key, part in parts.items() if part}

    def _with_new_heads(self, state: dict[str, Any]) -> dict[str, Any]:
        return {key: part.state_dict() for key, part in self.signal_parts.items()} | state

    def _load_learned_parts(self, state: dict[str, Any], last_weights: dict[str, Tensor]) -> None:
        for key, part in self._learned_parts().items():
            part.load_state_dict(state[key])
        self._average.resume(last_weights, self.updates)
        self._is_loaded, self._loaded_rewards = True, self.reward_scaler.state_dict()
        # The critics learned under the checkpoint's reward_scale and normalize_rewards.
        if (ratio := self.reward_scaler.ratio_to(state["reward_scaler"])) != 1:
            self.rescale_values(ratio)

    def _check_rewards(self, rewards: np.ndarray, endings: int) -> None:
        scale = self.reward_scaler.scale
        if outlier := self.reward_scaler.update_limit(rewards):
            self._warn_of_outlier(f"a reward is {outlier.value:g}")
        self.follow_reward_scale(scale)
        sizes = np.minimum(np.abs(rewards), self.reward_scaler.limit, dtype=np.float64)
        if ratio := self.reward_history.add(sizes, endings):
            self.follow_reward_units(ratio)

    def _warn_of_outlier(self, what: str) -> None:
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            logger.warning(
                "Behaviour '%s': %s, far beyond its usual size. Training limits its effect unless "
                "it keeps occurring. If you did not intend it, look for a division by a tiny "
                "number or unstable physics where the scene computes it.",
                *(self.context.behavior, what),
            )

    def _in_mlagents_units(self, metrics: dict[str, float]) -> dict[str, float]:
        """It never scales rewards."""
        return {
            tag: metrics[tag] / self.reward_scaler.scale**2
            for tag in CRITIC_LOSS_TAGS
            if tag in metrics
        }
