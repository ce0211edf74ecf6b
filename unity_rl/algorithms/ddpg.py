"""Deep Deterministic Policy Gradient (Lillicrap et al., 2015, arXiv:1509.02971).

TD3 (Fujimoto et al., 2018, arXiv:1802.09477) is the same with ``twin_critics``, ``target_noise``
and ``actor_interval``.
"""

import functools

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.off_policy import DeterministicAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.critics import Observed
from unity_rl.models.optimizers import Target, minimize
from unity_rl.settings.algorithms import DDPGSettings


class DDPG(DeterministicAlgorithm):
    settings: DDPGSettings

    def __init__(self, context: Context, settings: DDPGSettings) -> None:
        super().__init__(context, settings)
        self.critics = self.make_critics(
            1 + settings.twin_critics, context.spec.continuous_actions, 1
        )
        self.target_critics = Target(self.critics, settings)
        self.target_actor = Target(self.policy.actor, settings)
        self.networks |= {"critics": self.critics, "target_critics": self.target_critics}
        self.networks["target_actor"] = self.target_actor
        trained = [*self.critics.shared_parameters(), *self.policy.body_parameters()]
        rates = settings.critic_learning_rate, settings.critic_weight_decay
        self.critic_optimizers = [
            self.add_optimizer("critic_optimizer", trained, *rates),
            *self.add_head_optimizers("critic_optimizer", self.critics.signal_heads, *rates),
        ]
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
        seen = self.read(batch.observations)
        estimates = self.critics.estimate(seen, batch.continuous_actions).squeeze(3)
        errors = estimates - self.targets(batch)  # [critics, streams, batch]
        critic_loss = self.critic_losses(errors, batch.weights).sum()
        minimize(critic_loss, self.critic_optimizers)
        metrics = {"Losses/Value Loss": critic_loss} | self.value_metrics(estimates.mean((0, 2)))

        if actor:
            metrics["Losses/Policy Loss"] = self.actor_loss(seen.detach())
            self.actor_optimizer.minimize(metrics["Losses/Policy Loss"])
        return metrics, self.mean_of_streams(errors, 1)

    @torch.no_grad()
    def targets(self, batch: ReplayBatch) -> Tensor:
        """y = r + γ^k min Q̄(s', clip(μ̄(s') + ε)), as [streams, batch]"""
        following = self.read(batch.next_observations)
        actions = self.target_actor.network(following.features).tanh()
        if self.settings.target_noise:
            limit = self.settings.target_noise_clip
            noise = (self.settings.target_noise * torch.randn_like(actions)).clamp(-limit, limit)
            actions = (actions + noise).clamp(-1, 1)
        values = self.target_critics.network.estimate(following, actions)
        return batch.rewards + self.discounts(batch) * values.amin(dim=0).squeeze(2)

    def actor_loss(self, seen: Observed) -> Tensor:
        """−E[Q₁(s, tanh u)] + λ E[u²]. Once tanh saturates, only the penalty has a gradient."""
        unsquashed = self.policy.actor(seen.features)
        values = self.mean_of_streams(self.critics.estimate(seen, unsquashed.tanh())[0], 0)
        return self.settings.saturation_penalty * unsquashed.square().mean() - values.mean()

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        seen = self.read(observations)
        values = self.critics.estimate(seen, self.policy.actor(seen.features).tanh())
        return values.amin(dim=0)[0].flatten()

    def value_layers(self) -> list[nn.Module]:
        return [*self.critics.heads, *self.target_critics.network.heads]
