"""Q-learning with a softmax policy, π(a|s) ∝ exp(Q(s, a) / T), for discrete actions.

It is Munchausen DQN (Vieillard et al., 2020, arXiv:2007.14430) without the entropy bonus: the
target takes the expectation under π, and widens the gaps between actions as advantage learning
does. The temperature T follows the size of those gaps, so that π keeps a set entropy.

Q is the sum over branches of the chosen values, so π is a softmax within each branch.

As in DQN, the policy's values are the sums over the reward streams, and each signal's part has a
head beside it.
"""

import copy

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import ENTROPY_TAG, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.critics import SignalHeads, action_values
from unity_rl.models.optimizers import Target, minimize, regression_loss
from unity_rl.models.policy import Policy
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.exploration import HeldActions
from unity_rl.settings.algorithms import SoftQSettings
from unity_rl.types import Spec

_FIRST_TEMPERATURE, _TEMPERATURE_RANGE = 0.02, (1e-5, 1e3)  # in scaled rewards
_TEMPERATURE_RATE = 0.03
_HEAD_GAIN = 0.1  # so that first preferences are soon outweighed by rewards


class SoftQ(OffPolicyAlgorithm):
    continuous, discrete, stochastic = False, True, True
    settings: SoftQSettings

    @staticmethod
    def make_policy(spec: Spec, settings: SoftQSettings) -> Policy:
        """The policy's scores are the action values, and its temperature is saved with it."""
        policy = Policy(spec, settings, "squashed", settings.layer_norm)
        policy.register_buffer("temperature", torch.tensor(_FIRST_TEMPERATURE))
        policy.actor.start_near_zero(_HEAD_GAIN)
        return policy

    def __init__(self, context: Context, settings: SoftQSettings) -> None:
        super().__init__(context, settings)
        policy, rate = self.policy, settings.learning_rate
        self.noise = HeldActions(context.spec, settings.epsilon, context.noise_seed)
        self.generators["noise"] = self.noise.random
        shared = {id(policy.encoder): policy.encoder.duplicate(), id(policy.fast_step): None}
        self.target = Target(policy, settings, copy.deepcopy(policy, shared))
        self.networks["target"] = self.target
        self.signal_heads, self.target_signal_heads = self.add_signal_heads()
        self.value_optimizers = [
            self.add_optimizer("optimizer", policy.parameters(), rate),
            *self.add_head_optimizers("optimizer", self.signal_heads, rate),
        ]

    def controller(self) -> Controller:
        groups = self.settings.group_credit
        return Controller(self.policy, True, self.warmup, self.noise, tracks_groups=groups)

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            batch = self.sample()
            metrics, errors = self.run_step(self.learn, batch)
            self.target.step()
            if self.signal_names:
                self.target_signal_heads.step()
            self.finish_update(batch, metrics, errors)

    def learn(self, batch: ReplayBatch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step toward y = r + γ^k V̄(s') + α (Q(s, a) − V(s)), where V = E_π[Q].

        The last term is 0 on average under π, so it leaves V as it is. It makes the gaps between
        actions 1 / (1 − α) times as wide, which lifts them above the network's errors.
        """
        policy, branches = self.policy, self.policy.branches
        features, states = policy.encode(batch.observations, batch.windows)
        if states is not None:
            batch = batch.with_next_memory(states)
        sums, values = action_values(features, policy.actor, self.signal_heads)
        estimates = branches.pick(values, batch.discrete_actions).sum(dim=2)  # [streams, batch]
        with torch.no_grad():
            logs = self.log_probabilities(sums, batch.forbidden)
            probabilities = logs.exp()
            state_values = (probabilities * values).sum(dim=2)
            targets = batch.rewards + self.discounts(batch) * self.next_values(batch)
            targets = targets.add(estimates - state_values, alpha=self.settings.advantage_weight)
            entropy = -(probabilities * logs).sum(dim=1).mean()
            self.adjust_temperature(entropy, batch.forbidden)
        errors = estimates - targets
        loss = regression_loss(errors, self.settings.loss, batch.weights).mean()
        minimize(loss, self.value_optimizers)
        metrics = {"Losses/Value Loss": loss, ENTROPY_TAG: entropy}
        return metrics | self.value_metrics(state_values.mean(dim=1)), errors

    def log_probabilities(self, values: Tensor, forbidden: Tensor) -> Tensor:
        return self.policy.branches.log_probabilities(values / self.policy.temperature, forbidden)

    def next_values(self, batch: ReplayBatch) -> Tensor:
        """V̄(s'), as [streams, batch]."""
        heads = self.target_signal_heads.network
        return self._expect(
            self.target.network, heads, batch.next_observations, batch.next_forbidden
        )

    def adjust_temperature(self, entropy: Tensor, forbidden: Tensor) -> None:
        """log T rises while the entropy is below its target, as a share of the largest."""
        largest = self.policy.branches.largest_entropy(forbidden).mean()
        shortfall = (self.settings.target_entropy_fraction * largest - entropy) / (largest + 1e-8)
        self.policy.temperature.mul_((_TEMPERATURE_RATE * shortfall).exp())
        self.policy.temperature.clamp_(*_TEMPERATURE_RANGE)

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        return self._expect(self.policy, self.signal_heads, observations, forbidden)[0]

    def value_layers(self) -> list[nn.Module]:
        signals = [*self.signal_heads.values(), *self.target_signal_heads.network.values()]
        return [self.policy.actor.head, self.target.network.actor.head, *signals]

    def multiply_values(self, ratio: float) -> None:
        super().multiply_values(ratio)
        self.policy.temperature.mul_(ratio)  # so that π stays as it is

    def follow_schedules(self) -> None:
        super().follow_schedules()
        settings = self.settings
        share = min(self.transitions / settings.epsilon_steps, 1.0)
        self.noise.epsilon = settings.epsilon + share * (settings.final_epsilon - settings.epsilon)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {
            "Policy/Exploration": self.noise.epsilon,
            "Policy/Temperature": self.policy.temperature.item() / self.reward_scaler.scale,
        }

    def _expect(
        self, network: Policy, heads: SignalHeads, observations: list[Tensor], forbidden: Tensor
    ) -> Tensor:
        sums, values = action_values(network.encode(observations)[0], network.actor, heads)
        return (self.log_probabilities(sums, forbidden).exp() * values).sum(dim=2)
