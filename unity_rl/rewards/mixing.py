"""A behaviour's reward signals together: their rewards by name, their training, their saving."""

import copy
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.errors import InputError
from unity_rl.models.optimizers import Optimizer
from unity_rl.models.policy import Policy
from unity_rl.rewards import mlagents
from unity_rl.rewards.signals import GAIL, RND, Batch, Curiosity, Signal
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.settings.algorithms import (
    SIGNAL_SENSOR_KEYS,
    GAILSettings,
    LearningSettings,
    SignalSettings,
)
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
        device = policy.temperature.device
        self.signals = {
            name: _make_signal(name, own, spec, policy, settings, recordings).to(device)
            for name, own in self._settings.items()
        }
        self.fast_step = FastStep(tape)
        self._encoder = policy.encoder
        self._rows_at_once = policy.encoder.rows_at_once(settings.batch_size)
        unclipped = settings.model_copy(update={"max_gradient_norm": None})
        self._optimizers = {
            name: Optimizer(
                self.signals[name].parameters(),
                unclipped if own.formula == "mlagents" else settings,
                own.learning_rate,
            )
            for name, own in self._settings.items()
        }
        self._standardizers = {name: Standardizer() for name in self.signals}

    def compute_rewards(self, batch: Batch, counts: bool = True) -> dict[str, np.ndarray]:
        """Each signal's rewards, by its name. They are [batch], in the units of the scene's.

        Unless the batch ``counts``, the statistics that rescale novelty stay as they are.
        """
        rewards = {}
        for name, signal in self.signals.items():
            evaluate, parts = torch.no_grad()(signal.rewards), []
            for part in split_rows(batch, self._rows_at_once):
                result = self._encoder.run_step(self.fast_step, evaluate, part)
                parts.append(result.cpu().numpy().copy())
            values = np.concatenate(parts)
            if signal.is_novelty:
                standardize = self._standardizers[name]
                values = (standardize if counts else copy.copy(standardize))(values)
            rewards[name] = (self._settings[name].strength * values).astype(np.float32)
        return rewards

    def learn(self, batch: Batch) -> dict[str, Tensor]:
        """One gradient step of each signal. Returns metrics."""
        count = len(batch.forbidden)
        experts = tuple(signal.sample_expert(count) for signal in self.signals.values())
        return self._encoder.run_step(self.fast_step, self._learn, (batch, experts))

    def update_normalizers(self, observations: Sequence[np.ndarray]) -> None:
        for signal in self.signals.values():
            signal.update_normalizers(observations)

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

    def load_weights(self, state: dict[str, Any]) -> None:
        """Another run's. Only rewards that are not rescaled need the networks that gave them."""
        for name, signal in self.signals.items():
            is_alike = state.get(name, {}).get("structure") == self._structure(name)
            if is_alike and isinstance(signal, mlagents.MLAgentsSignal):
                networks = state[name]["networks"]
                if _shapes(networks) == _shapes(signal.state_dict()):  # or the scene has changed
                    signal.load_state_dict(networks)

    def load_mlagents(self, modules: Mapping[str, Any]) -> None:
        for name, signal in self.signals.items():
            if isinstance(signal, mlagents.MLAgentsSignal):
                untrained = copy.deepcopy(signal.state_dict())
                try:
                    signal.load_mlagents(*(modules.get(key, {}) for key in signal.checkpoint_keys))
                    continue
                except InputError:
                    signal.load_state_dict(untrained)
            logger.warning(
                "The checkpoint of mlagents-learn has no networks that fit the reward signal '%s', "
                "so that signal starts untrained. The policy is kept.",
                name,
            )

    def _learn(self, inputs: tuple[Batch, tuple[RolloutBatch | None, ...]]) -> dict[str, Tensor]:
        batch, experts = inputs
        metrics: dict[str, Tensor] = {}
        for (name, signal), expert in zip(self.signals.items(), experts, strict=True):
            loss, reported = signal.loss(batch, expert)
            self._optimizers[name].minimize(loss)
            metrics |= reported
        return metrics

    def _structure(self, name: str) -> str:
        own = self._settings[name]
        more = {"formula", *SIGNAL_SENSOR_KEYS} if own.formula == "mlagents" else set()
        return own.model_dump_json(include=_STRUCTURE | more)


def _shapes(state: dict[str, Any]) -> dict[str, torch.Size]:
    return {key: each.shape for key, each in state.items() if isinstance(each, Tensor)}


def _make_signal(
    name: str,
    settings: SignalSettings,
    spec: Spec,
    policy: Policy,
    algorithm: LearningSettings,
    recordings: Recordings,
) -> Signal:
    expert = recordings.load(settings, spec) if isinstance(settings, GAILSettings) else None
    if settings.formula == "mlagents":
        return mlagents.make_signal(name, spec, settings, algorithm, expert)
    encoder = policy.encoder.duplicate()
    if isinstance(settings, GAILSettings) and expert is not None:
        return GAIL(spec, encoder, settings, expert)
    return RND(encoder, settings) if name == "rnd" else Curiosity(spec, encoder, settings)
