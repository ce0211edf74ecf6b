"""Continuous Actor-Critic Learning Automaton (van Hasselt and Wiering, 2007), from replay."""

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG, Context
from unity_rl.algorithms.off_policy import DeterministicAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.layers import Critics
from unity_rl.models.optimizers import Target, minimize, regression_loss
from unity_rl.settings.algorithms import CACLASettings


class CACLA(DeterministicAlgorithm):
    settings: CACLASettings

    def __init__(self, context: Context, settings: CACLASettings) -> None:
        super().__init__(context, settings)
        self.value = Critics(1, self.policy.encoder.size, 1, settings).to(context.device)
        self.target = Target(self.value, settings)
        self.networks |= {"value": self.value, "target": self.target}
        trained = [*self.value.parameters(), *self.policy.body_parameters()]
        self.critic_optimizer = self.add_optimizer(
            "critic_optimizer", trained, settings.critic_learning_rate
        )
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
            next_values = self.target.network(self.policy.encoder(batch.next_observations))
        features = self.policy.encoder(batch.observations)
        values = self.value(features).flatten()
        errors = batch.rewards + self.discounts(batch) * next_values.flatten() - values
        critic_loss = regression_loss(errors, self.settings.loss, batch.weights)

        # The actor moves toward each action that turned out better than expected, by the same
        # amount however much better it was.
        better = (errors.detach() > 0).float()
        weights = better if batch.weights is None else better * batch.weights
        distances = self.policy.actor(features.detach()).tanh() - batch.continuous_actions
        actor_loss = (weights * distances.square().sum(dim=1)).sum() / weights.sum().clamp(min=1e-8)

        minimize(critic_loss + actor_loss, [self.critic_optimizer, self.actor_optimizer])
        return {
            "Losses/Value Loss": critic_loss,
            "Losses/Policy Loss": actor_loss,
            "Policy/Positive TD Share": better.mean(),
            VALUE_TAG: values.mean(),
        }, errors

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor:
        return self.value(self.policy.encoder(observations)).flatten()

    def value_layers(self) -> list[nn.Module]:
        return [self.value.layers[-1], self.target.network.layers[-1]]
