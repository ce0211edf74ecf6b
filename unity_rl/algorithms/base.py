"""What the training loop needs from an algorithm, and the bookkeeping that all of them share.

No learning rule lives here. Each algorithm's file holds all of its own.
"""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from unity_rl.algorithms.bookkeeping import Averages
from unity_rl.experience.collector import Controller
from unity_rl.experience.transitions import Transitions
from unity_rl.networks.normalizers import RewardScaler
from unity_rl.networks.optimizers import Optimizer
from unity_rl.networks.policy import Policy
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.steps import Spec

VALUE_TAG = "Policy/Extrinsic Value"


@dataclasses.dataclass(frozen=True)
class Context:
    spec: Spec
    device: torch.device
    max_steps: int  # where schedules end
    replay_seed: int
    warmup_seed: int
    noise_seed: int


class Algorithm(ABC):
    continuous: ClassVar[bool]
    discrete: ClassVar[bool]
    on_policy: ClassVar[bool] = False

    def __init__(self, context: Context, settings: LearningSettings) -> None:
        self.context = context
        self.policy = self.make_policy(context.spec, settings).to(context.device)
        self.reward_scaler = RewardScaler(settings.gamma, settings.normalize_rewards)
        self.averages = Averages()
        self.transitions = 0
        self.episodes = 0
        self.updates = 0
        self._reward_clip = settings.reward_clip

    @staticmethod
    @abstractmethod
    def make_policy(spec: Spec, settings: Any) -> Policy: ...

    @classmethod
    def evaluation_controller(cls, policy: Policy, settings: Any, seed: int) -> Controller:
        return Controller(policy, explore=False)

    @abstractmethod
    def controller(self) -> Controller:
        """How to act while training."""

    def observe(self, transitions: Transitions) -> None:
        if limit := self._reward_clip:
            transitions = dataclasses.replace(
                transitions,
                rewards=transitions.rewards.clip(-limit, limit),
                branch_rewards=transitions.branch_rewards.clip(-limit, limit),
            )
        self.store(transitions)
        self.transitions += len(transitions)
        self.episodes += int(np.count_nonzero(transitions.terminated | transitions.truncated))
        self.follow_schedules()

    @abstractmethod
    def store(self, transitions: Transitions) -> None: ...

    @abstractmethod
    def update(self) -> None:
        """Run the gradient steps that are owed, if any."""

    @property
    def progress(self) -> float:
        return min(self.transitions / self.context.max_steps, 1.0)

    def follow_schedules(self) -> None:
        for part in vars(self).values():
            if isinstance(part, Optimizer):
                part.follow_schedule(self.progress)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.context.device)

    def metrics(self) -> dict[str, float]:
        """Means since the last call, by TensorBoard tag."""
        metrics = self.averages.take()
        if VALUE_TAG in metrics:
            metrics[VALUE_TAG] /= self.reward_scaler.scale
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """The counters, and every attribute that has a ``state_dict``: tensors and plain data."""
        counters = {name: getattr(self, name) for name in ("transitions", "episodes", "updates")}
        return counters | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.transitions, self.episodes = state["transitions"], state["episodes"]
        self.updates = state["updates"]
        self.follow_schedules()

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if hasattr(part, "state_dict")}
