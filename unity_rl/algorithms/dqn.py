"""Deep Q-Network (Mnih et al., 2015), plain or Double (van Hasselt et al., arXiv:1509.06461).

Each action branch has its own head, which learns its own values from its own reward if the
environment gives one, and from the shared reward otherwise.

The policy's values are the sums over the reward streams, so it acts by itself. Each signal's part
has a head beside it, and the scene's part is what remains.
"""

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.errors import InputError
from unity_rl.models.critics import action_values
from unity_rl.models.optimizers import Target, minimize, regression_loss
from unity_rl.models.policy import Policy
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.exploration import EpsilonNoise
from unity_rl.settings.algorithms import DQNSettings
from unity_rl.types import Spec


class DQN(OffPolicyAlgorithm):
    continuous, discrete = False, True
    settings: DQNSettings

    @staticmethod
    def make_policy(spec: Spec, settings: DQNSettings) -> Policy:
        """The policy's scores are the action values."""
        return Policy(spec, settings, "deterministic", settings.layer_norm)

    @classmethod
    def evaluation_controller(cls, policy: Policy, settings: DQNSettings, seed: int) -> Controller:
        noise = EpsilonNoise(policy.branches.sizes, settings.exploration.evaluation_epsilon, seed)
        return Controller(policy, explore=False, noise=noise)

    def __init__(self, context: Context, settings: DQNSettings) -> None:
        super().__init__(context, settings, per_branch=True)
        heads = range(len(context.spec.discrete_branches))
        learning = [head for head in heads if head not in settings.frozen_heads]
        self._learning_heads = torch.tensor(learning, device=context.device)
        if not learning or not set(settings.frozen_heads) <= set(heads):
            raise InputError(
                f"algorithm.frozen_heads is {list(settings.frozen_heads)}, but the behaviour's "
                f"discrete action branches are numbered {list(heads)}. List only those numbers, "
                "and leave at least one out, so that it can learn."
            )
        self.noise = EpsilonNoise(context.spec.discrete_branches, 1.0, context.noise_seed)
        self.target_encoder = Target(self.policy.encoder, settings, self.policy.encoder.duplicate())
        self.target_heads = Target(self.policy.actor, settings)
        self.networks |= {"target_encoder": self.target_encoder, "target_heads": self.target_heads}
        self.signal_heads, self.target_signal_heads = self.add_signal_heads()
        rate = settings.learning_rate
        self.value_optimizers = [
            self.add_optimizer("optimizer", self.policy.parameters(), rate),
            *self.add_head_optimizers("optimizer", self.signal_heads, rate),
        ]
        self.generators["noise"] = self.noise.random
        self.follow_schedules()

    def controller(self) -> Controller:
        if self.settings.exploration.kind == "softmax":
            return Controller(self.policy, explore=True, warmup=self.warmup)
        return Controller(self.policy, explore=False, warmup=self.warmup, noise=self.noise)

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            batch = self.sample()
            metrics, errors = self.run_step(self.learn, batch)
            self.target_encoder.step()
            self.target_heads.step()
            if self.signal_names:
                self.target_signal_heads.step()
            self.finish_update(batch, metrics, errors)

    def learn(self, batch: ReplayBatch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics and TD errors."""
        features = self.policy.encoder(batch.observations)
        _, values = action_values(features, self.policy.actor, self.signal_heads)
        estimates = self.policy.branches.pick(values, batch.discrete_actions)
        errors = (estimates - self.targets(batch)).mT  # [streams, heads, batch]
        if self.settings.frozen_heads:
            errors = errors.index_select(1, self._learning_heads)
        loss = regression_loss(errors, self.settings.loss, batch.weights).mean()
        minimize(loss, self.value_optimizers)
        return {"Losses/Value Loss": loss} | self.value_metrics(estimates.mean((1, 2))), errors

    @torch.no_grad()
    def targets(self, batch: ReplayBatch) -> Tensor:
        """y = r + γ^k Q̄(s', a*), as [streams, batch, heads]. a* is the best allowed action by the
        sum of Q̄, or of Q if Double."""
        policy, features = self.policy, self.target_encoder.network(batch.next_observations)
        heads = self.target_heads.network, self.target_signal_heads.network
        choosing, values = action_values(features, *heads)
        if self.settings.double:
            choosing = policy.actor(policy.encoder(batch.next_observations))
        best = policy.branches.best(choosing, batch.next_forbidden)
        return batch.rewards + self.discounts(batch)[..., None] * policy.branches.pick(values, best)

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        features, branches = self.policy.encoder(observations), self.policy.branches
        sums, values = action_values(features, self.policy.actor, self.signal_heads)
        return branches.pick(values[0], branches.best(sums, forbidden)).mean(dim=1)

    def value_layers(self) -> list[nn.Module]:
        signals = [*self.signal_heads.values(), *self.target_signal_heads.network.values()]
        return [self.policy.actor.head, self.target_heads.network.head, *signals]

    @property
    def exploration_level(self) -> float:
        """ε falls linearly. A temperature falls geometrically, since it acts by its ratios."""
        schedule = self.settings.exploration
        share = min(self.transitions / schedule.steps, 1.0)
        if schedule.kind == "softmax":
            return schedule.start * (schedule.end / schedule.start) ** share
        return schedule.start + (schedule.end - schedule.start) * share

    def follow_schedules(self) -> None:
        super().follow_schedules()
        self.noise.epsilon = self.exploration_level
        self.policy.temperature.fill_(self.exploration_level)

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Exploration": self.exploration_level}
