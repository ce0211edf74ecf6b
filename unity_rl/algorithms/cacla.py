"""Continuous Actor-Critic Learning Automaton (van Hasselt and Wiering, 2007), from replay."""

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import Context
from unity_rl.algorithms.off_policy import DeterministicAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.optimizers import Target, minimize
from unity_rl.settings.algorithms import CACLASettings


class CACLA(DeterministicAlgorithm):
    settings: CACLASettings

    def __init__(self, context: Context, settings: CACLASettings) -> None:
        super().__init__(context, settings)
        self.value = self.make_critics(1, 0, 1)
        self.target = Target(self.value, settings)
        self.networks |= {"value": self.value, "target": self.target}
        trained = [*self.value.shared_parameters(), *self.policy.body_parameters()]
        rate = settings.critic_learning_rate
        self.critic_optimizers = [
            self.add_optimizer("critic_optimizer", trained, rate),
            *self.add_head_optimizers("critic_optimizer", self.value.signal_heads, rate),
        ]
        self.actor_optimizer = self.add_optimizer(
            "actor_optimizer", self.policy.actor.parameters(), settings.learning_rate
        )

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            batch = self.sample()
            metrics, errors = self.run_step(self.learn, batch)
            self.target.step()
            self.finish_update(batch, metrics, errors)

    def learn(self, batch: ReplayBatch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics and TD errors."""
        # δ = r + γ^k V̄(s') − V(s)
        with torch.no_grad():
            next_values = self.target.network.estimate(self.read(batch.next_observations))
        seen = self.read(batch.observations)
        values = self.value.estimate(seen).squeeze(3)  # [1, streams, batch]
        errors = batch.rewards + self.discounts(batch) * next_values.squeeze(3) - values
        critic_loss = self.critic_losses(errors, batch.weights).squeeze(0)
        errors = self.mean_of_streams(errors, 1).flatten()

        # The actor moves toward each action that turned out better than expected, by the same
        # amount however much better it was.
        better = (errors.detach() > 0).float()
        weights = better if batch.weights is None else better * batch.weights
        distances = self.policy.actor(seen.detach().features).tanh() - batch.continuous_actions
        actor_loss = (weights * distances.square().sum(dim=1)).sum() / weights.sum().clamp(min=1e-8)

        minimize(critic_loss + actor_loss, [*self.critic_optimizers, self.actor_optimizer])
        return {
            "Losses/Value Loss": critic_loss,
            "Losses/Policy Loss": actor_loss,
            "Policy/Positive TD Share": better.mean(),
            **self.value_metrics(values.mean((0, 2))),
        }, errors

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        return self.value.estimate(self.read(observations))[0, 0].flatten()

    def value_layers(self) -> list[nn.Module]:
        return [*self.value.heads, *self.target.network.heads]
