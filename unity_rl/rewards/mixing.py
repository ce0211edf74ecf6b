"""A behaviour's reward signals together: their rewards by name, their training, their saving."""

import logging
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.models.optimizers import Optimizer
from unity_rl.models.policy import Policy
from unity_rl.rewards.signals import GAIL, RND, Batch, Curiosity, Signal
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.settings.algorithms import GAILSettings, LearningSettings, SignalSettings
from unity_rl.tape import FastStep, split_rows
from unity_rl.types import Spec

_ROWS_REMEMBERED = 2048
_MOST_DEVIATIONS = 5.0
_STRUCTURE = {"hidden_sizes", "use_actions", "use_vail"}

logger = logging.getLogger(__name__)


class Standardizer:
    """Centred on their recent mean, errors do not reward an agent for delaying its episode's end.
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
            name: Optimizer(signal.parameters(), settings, self._settings[name].learning_rate)
            for name, signal in self.signals.items()
        }
        self._standardizers = {name: Standardizer() for name in self.signals}

    def compute_rewards(self, batch: Batch) -> dict[str, np.ndarray]:
        """Each signal's rewards, by its name. They are [batch], in the units of the scene's."""
        rewards = {}
        for name, signal in self.signals.items():
            evaluate, parts = torch.no_grad()(signal.rewards), []
            for part in split_rows(batch, self._rows_at_once):
                result = self._encoder.run_step(self.fast_step, evaluate, part)
                parts.append(result.cpu().numpy().copy())
            values = np.concatenate(parts)
            if signal.is_novelty:
                values = self._standardizers[name](values)
            rewards[name] = (self._settings[name].strength * values).astype(np.float32)
        return rewards

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step of each signal. Returns metrics."""
        count = len(batch.forbidden)
        experts = tuple(signal.sample_expert(count) for signal in self.signals.values())
        return self._encoder.run_step(self.fast_step, self._learn, (batch, experts))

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
                logger.warning(
                    "The checkpoint was saved without the reward signal '%s', or with other "
                    "networks for it, so that signal starts untrained. The policy is kept.",
                    name,
                )
                continue
            signal.load_state_dict(state[name]["networks"])
            self._optimizers[name].load_state_dict(state[name]["optimizer"])
            self._standardizers[name].moments = list(state[name]["moments"])

    def _learn(self, inputs: tuple[Batch, tuple[RolloutBatch | None, ...]]) -> dict[str, Tensor]:
        batch, experts = inputs
        metrics: dict[str, Tensor] = {}
        for (name, signal), expert in zip(self.signals.items(), experts, strict=True):
            loss, reported = signal.loss(batch, expert)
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
    encoder = policy.encoder.duplicate()
    if isinstance(settings, GAILSettings):
        return GAIL(spec, encoder, settings, recordings.load(settings, spec))
    return RND(encoder, settings) if name == "rnd" else Curiosity(spec, encoder, settings)
