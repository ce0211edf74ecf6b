"""Continuous Actor-Critic Learning Automaton (van Hasselt and Wiering, 2007), from replay."""

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import VALUE_TAG, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.layers import make_critics
from unity_rl.models.optimizers import Target, minimize, regression_loss
from unity_rl.models.policy import Policy, make_deterministic_policy
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.exploration import ContinuousNoise
from unity_rl.settings.algorithms import CACLASettings
from unity_rl.types import Spec


class CACLA(OffPolicyAlgorithm):
    continuous, discrete = True, False
    settings: CACLASettings

    @staticmethod
    def make_policy(spec: Spec, settings: CACLASettings) -> Policy:
        return make_deterministic_policy(spec, settings)

    def __init__(self, context: Context, settings: CACLASettings) -> None:
        super().__init__(context, settings)
        self.noise = ContinuousNoise(settings.noise, context.noise_seed)
        self.generators["noise"] = self.noise.random
        self.value = make_critics(1, self.policy.encoder.size, 1, settings)
        self.value.to(context.device)
        self.target = Target(self.value, settings)
        self.networks |= {"value": self.value, "target": self.target}
        trained = [*self.value.parameters(), *self.policy.body_parameters()]
        self.critic_optimizer = self.add_optimizer(
            "critic_optimizer", trained, settings.critic_learning_rate
        )
        self.actor_optimizer = self.add_optimizer(
            "actor_optimizer", self.policy.actor.parameters(), settings.learning_rate
        )

    def controller(self) -> Controller:
        return Controller(self.policy, explore=False, warmup=self.warmup, noise=self.noise)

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

    def follow_schedules(self) -> None:
        super().follow_schedules()
        self.noise.episodes = self.episodes

    def metrics(self) -> dict[str, float]:
        return super().metrics() | {"Policy/Noise": self.noise.sigma}
