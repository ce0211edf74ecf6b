"""The algorithms by name, users' own among them, and which actions each can learn."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.cacla import CACLA
from unity_rl.algorithms.ddpg import DDPG
from unity_rl.algorithms.dqn import DQN
from unity_rl.algorithms.poca import POCA
from unity_rl.algorithms.ppo import PPO
from unity_rl.algorithms.sac import SAC
from unity_rl.algorithms.softq import SoftQ
from unity_rl.errors import InputError
from unity_rl.models.policy import Policy, make_clipped_policy
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import CustomSettings
from unity_rl.settings.resolving import registered_with_options
from unity_rl.types import Spec

_PLAIN_TYPES = bool, int, float, str, type(None)


class TrainablePolicy:
    """What a user's own algorithm gets of the policy. This much stays the same in every release."""

    def __init__(self, policy: Policy, context: Context) -> None:
        self.spec = context.spec
        self.device = context.device
        self._policy = policy

    def parameters(self) -> Iterator[Tensor]:
        return self._policy.parameters()

    def judge(self, transitions: Transitions) -> tuple[Tensor, Tensor]:
        """log π(a|s) of the actions taken, and the entropy of π(·|s). Both [transitions]."""
        actions = transitions.continuous_actions, transitions.discrete_actions
        *observations, forbidden, continuous, discrete = (
            torch.from_numpy(array).to(self.device)
            for array in (*transitions.observations, transitions.forbidden, *actions)
        )
        outputs = self._policy(self._policy.encoder(observations))
        return self._policy.judge(outputs, forbidden, continuous, discrete)


class Custom(Algorithm):
    """Runs an algorithm that a user has registered."""

    continuous = discrete = on_policy = stochastic = True

    @staticmethod
    def make_policy(spec: Spec, settings: CustomSettings) -> Policy:
        return make_clipped_policy(spec, settings)

    def __init__(self, context: Context, settings: CustomSettings) -> None:
        super().__init__(context, settings)
        kind, options = registered_with_options(settings)
        self.user = kind(TrainablePolicy(self.policy, context), **options)
        if isinstance(generator := getattr(self.user, "random", None), np.random.Generator):
            self.generators["user"] = generator
        self.state_dict()  # one that cannot be saved is refused before any training is lost

    def store(self, transitions: Transitions) -> None:
        if not len(transitions):
            return
        if (metrics := self.user.learn(self.reward_scaler.shape(transitions))) is not None:
            self.updates += 1
            for tag, value in metrics.items():
                self.averages.add({tag: torch.as_tensor(value).detach().float().mean().cpu()})
        self.update_normalizers(transitions.observations)

    def update(self) -> None:
        pass  # the user's learn has done that, if it was time

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"user": _plain(self.user.state_dict())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.user.load_state_dict(state["user"])

    def load_weights(self, state: dict[str, Any]) -> None:
        self.policy.load_state_dict(state["policy"])

    def load_random_state(self, state: dict[str, Any]) -> None:
        super().load_random_state(self.random_state() | state)  # its generator may be new

    def follow_reward_units(self, ratio: float) -> None:
        pass  # we hold none of its rewards


def _plain(value: Any) -> Any:
    """What a checkpoint can load without running code. Arrays come back as tensors."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Tensor) or type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, np.generic) and type(value.item()) in _PLAIN_TYPES:
        return value.item()
    kind = type(value).__name__
    if isinstance(value, np.ndarray):
        with contextlib.suppress(TypeError):  # unless it holds no numbers
            return torch.from_numpy(value.copy())  # torch cannot read a reversed view
        kind += f" of {value.dtype}"
    raise InputError(
        f"Your algorithm's state_dict holds a {kind}, which a checkpoint could not load safely. "
        "Use tensors, numbers, text, lists and dictionaries."
    )


ALGORITHMS: dict[str, type[Algorithm]] = {
    "sac": SAC,
    "softq": SoftQ,
    "ppo": PPO,
    "poca": POCA,
    "ddpg": DDPG,
    "td3": DDPG,
    "dqn": DQN,
    "cacla": CACLA,
}


def algorithm_type(name: str) -> type[Algorithm]:
    return ALGORITHMS.get(name, Custom)


def choose_algorithm(name: str, behavior: str, spec: Spec) -> type[Algorithm]:
    has_actions = spec.continuous_actions or spec.discrete_branches
    if not has_actions or not any(sensor.size for sensor in spec.sensors):
        raise InputError(
            f"Behaviour '{behavior}' has {spec}. It needs both observations and actions to learn: "
            "add them, or set its Behavior Type to Heuristic Only."
        )
    able = [
        each
        for each, algorithm in ALGORITHMS.items()
        if (algorithm.continuous or not spec.continuous_actions)
        and (algorithm.discrete or not spec.discrete_branches)
    ]
    if name in ALGORITHMS and name not in able:
        raise InputError(
            f"Behaviour '{behavior}' has {spec}, and {name} cannot learn that kind of action. "
            f"Choose one of these algorithms: {', '.join(able)}."
        )
    return algorithm_type(name)
