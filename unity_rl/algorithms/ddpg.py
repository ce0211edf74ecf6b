"""Deep Deterministic Policy Gradient (Lillicrap et al., 2015, arXiv:1509.02971).

TD3 (Fujimoto et al., 2018, arXiv:1802.09477) is the same with ``twin_critics``, ``target_noise``
and ``actor_interval``.
"""

import functools

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG, Context
from unity_rl.algorithms.off_policy import DeterministicAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.layers import Critics
from unity_rl.models.optimizers import Target, regression_loss
from unity_rl.settings.algorithms import DDPGSettings


class DDPG(DeterministicAlgorithm):
    settings: DDPGSettings

    def __init__(self, context: Context, settings: DDPGSettings) -> None:
        super().__init__(context, settings)
        inputs = self.policy.encoder.size + context.spec.continuous_actions
        self.critics = Critics(1 + settings.twin_critics, inputs, 1, settings)
        self.critics.to(context.device)
        self.target_critics = Target(self.critics, settings)
        self.target_actor = Target(self.policy.actor, settings)
        self.networks |= {"critics": self.critics, "target_critics": self.target_critics}
        self.networks["target_actor"] = self.target_actor
        trained = [*self.critics.parameters(), *self.policy.body_parameters()]
        self.critic_optimizer = self.add_optimizer(
            "critic_optimizer", trained, settings.critic_learning_rate, settings.critic_weight_decay
        )
        self.actor_optimizer = self.add_optimizer(
            "actor_optimizer", self.policy.actor.parameters(), settings.learning_rate
        )

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            batch = self.sample()
            actor = self.updates % self.settings.actor_interval == 0
            learn = functools.partial(self.learn, actor=actor)
            metrics, errors = self.run_step(learn, batch)
            if actor:
                self.target_critics.step()
                self.target_actor.step()
            self.finish_update(batch, metrics, errors)

    def learn(self, batch: ReplayBatch, actor: bool = True) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics and TD errors."""
        features = self.policy.encoder(batch.observations)
        estimates = self.critics(torch.cat([features, batch.continuous_actions], dim=1)).squeeze(2)
        errors = estimates - self.targets(batch)  # [critics, batch]
        critic_loss = regression_loss(errors, self.settings.loss, batch.weights).sum()
        self.critic_optimizer.minimize(critic_loss)
        metrics = {"Losses/Value Loss": critic_loss, VALUE_TAG: estimates.mean()}

        if actor:
            metrics["Losses/Policy Loss"] = self.actor_loss(features.detach())
            self.actor_optimizer.minimize(metrics["Losses/Policy Loss"])
        return metrics, errors

    @torch.no_grad()
    def targets(self, batch: ReplayBatch) -> Tensor:
        """y = r + γ^k min Q̄(s', clip(μ̄(s') + ε))"""
        features = self.policy.encoder(batch.next_observations)
        actions = self.target_actor.network(features).tanh()
        if self.settings.target_noise:
            limit = self.settings.target_noise_clip
            noise = (self.settings.target_noise * torch.randn_like(actions)).clamp(-limit, limit)
            actions = (actions + noise).clamp(-1, 1)
        values = self.target_critics.network(torch.cat([features, actions], dim=1))
        return batch.rewards + self.discounts(batch) * values.amin(dim=0).flatten()

    def actor_loss(self, features: Tensor) -> Tensor:
        """−E[Q₁(s, tanh u)] + λ E[u²]. Once tanh saturates, only the penalty has a gradient."""
        unsquashed = self.policy.actor(features)
        values = self.critics(torch.cat([features, unsquashed.tanh()], dim=1))[0]
        return self.settings.saturation_penalty * unsquashed.square().mean() - values.mean()

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        features = self.policy.encoder(observations)
        values = self.critics(torch.cat([features, self.policy.actor(features).tanh()], dim=1))
        return values.amin(dim=0).flatten()

    def value_layers(self) -> list[nn.Module]:
        return [self.critics.layers[-1], self.target_critics.network.layers[-1]]
