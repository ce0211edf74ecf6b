"""A behaviour's reward signals together: training them, and summing what they pay."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.models.optimizers import Optimizer
from unity_rl.models.policy import Policy
from unity_rl.rewards.base import Moves, Signal
from unity_rl.rewards.curiosity import RND, Curiosity
from unity_rl.rewards.gail import GAIL
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.settings.algorithms import GAILSettings, LearningSettings, SignalSettings
from unity_rl.tape import FastStep
from unity_rl.types import Spec

_ROWS_REMEMBERED = 2048
_MOST_DEVIATIONS = 5.0
_STRUCTURE = {"hidden_sizes", "use_actions", "use_vail"}

logger = logging.getLogger(__name__)


class Standardizer:
    """Centred on their recent mean, errors do not pay an agent for putting its episode's end off.
    Divided by their deviation over the whole run, they fade once nothing is new."""

    def __init__(self) -> None:
        self.moments = [0.0, 0.0, 0.0]  # the mean, the sum of squared distances, and the count

    def __call__(self, errors: np.ndarray) -> np.ndarray:
        values, (mean, squares, count) = errors.astype(np.float64), self.moments
        count += len(values)
        mean += (values.mean() - mean) * min(len(values) / min(count, _ROWS_REMEMBERED), 1)
        squares += np.square(values - mean).sum()
        self.moments = [float(mean), float(squares), count]
        deviation = math.sqrt(max(squares / count, 1e-30))
        return ((values - mean) / deviation).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)


class RewardSignals:
    def __init__(
        self,
        spec: Spec,
        policy: Policy,
        settings: LearningSettings,
        recordings: Recordings,
        tape: bool,
    ) -> None:
        self._settings = settings.signals
        self.signals = {
            name: _make_signal(name, own, spec, policy, recordings).to(policy.temperature.device)
            for name, own in self._settings.items()
        }
        self.fast_step = FastStep(tape)
        self._encoder = policy.encoder
        self._rows_at_once = policy.encoder.rows_at_once(settings.batch_size)
        self._optimizers = {
            name: Optimizer(
                (each for each in signal.parameters() if each.requires_grad),
                settings,
                self._settings[name].learning_rate,
            )
            for name, signal in self.signals.items()
        }
        self._standardizers = {name: Standardizer() for name in self.signals}

    def compute_rewards(self, moves: Moves) -> tuple[np.ndarray, dict[str, Tensor]]:
        """[batch], in the scene's rewards; and metrics."""
        total, metrics = np.zeros(len(moves.discrete_actions), np.float32), {}
        for name, signal in self.signals.items():
            evaluate, parts = torch.no_grad()(signal.rewards), []
            for start in range(0, len(total), self._rows_at_once):
                part = moves.rows(slice(start, start + self._rows_at_once))
                parts.append(
                    self._encoder.repeat(self.fast_step, evaluate, part, key=name)
                    .cpu()
                    .numpy()
                    .copy()
                )
            rewards = np.concatenate(parts)
            if signal.is_novelty:
                rewards = self._standardizers[name](rewards)
            rewards = (self._settings[name].strength * rewards).astype(np.float32)
            metrics[reward_tag(name)] = torch.tensor(np.abs(rewards).mean())
            total += rewards
        return total, metrics

    def learn(self, moves: Moves) -> dict[str, Tensor]:
        for signal in self.signals.values():
            moves = signal.with_examples(moves)
        return self._encoder.repeat(self.fast_step, self._learn, moves)

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "structure": self._structure(name),
                "networks": signal.state_dict(),
                "optimizer": self._optimizers[name].state_dict(),
                "moments": self._standardizers[name].moments,
            }
            for name, signal in self.signals.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, signal in self.signals.items():
            if state.get(name, {}).get("structure") != self._structure(name):
                logger.warning("The checkpoint has no such %s networks, so they start anew.", name)
                continue
            signal.load_state_dict(state[name]["networks"])
            self._optimizers[name].load_state_dict(state[name]["optimizer"])
            self._standardizers[name].moments = list(state[name]["moments"])

    def _learn(self, moves: Moves) -> dict[str, Tensor]:
        metrics: dict[str, Tensor] = {}
        for name, signal in self.signals.items():
            loss, reported = signal.loss(moves)
            self._optimizers[name].minimize(loss)
            metrics |= reported
        return metrics

    def _structure(self, name: str) -> str:
        return self._settings[name].model_dump_json(include=_STRUCTURE)


def reward_tag(name: str) -> str:
    return f"Policy/{name.capitalize()} Reward"


def _make_signal(
    name: str, settings: SignalSettings, spec: Spec, policy: Policy, recordings: Recordings
) -> Signal:
    encoder = policy.encoder.twin()
    if isinstance(settings, GAILSettings):
        return GAIL(spec, encoder, settings, recordings.load(settings, spec))
    return RND(encoder, settings) if name == "rnd" else Curiosity(spec, encoder, settings)
