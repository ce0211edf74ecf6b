"""Soft Actor-Critic, for continuous, discrete and hybrid actions.

By default this is the form with target critics and a learned temperature (Haarnoja et al., 2018,
arXiv:1812.05905). ``value_network`` selects the original, with a state-value network and its
target (arXiv:1801.01290).

A critic takes the continuous action as input and gives one value per discrete action. Q is the
mean over branches of the chosen values, so its expectation under the policy is exact.

Each reward stream has its own head, target and entropy bonus. The actor follows their mean.

With the architecture ``mlagents`` this is the original form, and each network has its own body.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from unity_rl.algorithms.base import CRITIC_LOSS_TAGS, ENTROPY_TAG, Context
from unity_rl.algorithms.off_policy import OffPolicyAlgorithm
from unity_rl.buffers.replay import ReplayBatch
from unity_rl.models.critics import Critics, MLAgentsCritics, Observed
from unity_rl.models.mlagents import State
from unity_rl.models.mlagents_moments import load_moments
from unity_rl.models.optimizers import Optimizer, Target, minimize
from unity_rl.models.policy import Outputs, Policy, sample_squashed
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.algorithms import SACSettings
from unity_rl.tape import map_tensors
from unity_rl.types import Spec

# A checkpoint of mlagents-learn holds no replay. So its policy first plays a tenth of max_steps,
# but no fewer and no more batches' worth than these.
_FEWEST_BATCHES, _MOST_BATCHES = 20, 100

logger = logging.getLogger(__name__)


class SoftValues(NamedTuple):
    values: Tensor  # [streams, batch]
    entropies: dict[str, Tensor]  # [batch], for each kind of action that the behaviour has
    outputs: Outputs


class SAC(OffPolicyAlgorithm):
    continuous = discrete = stochastic = True
    settings: SACSettings

    @staticmethod
    def make_policy(spec: Spec, settings: SACSettings) -> Policy:
        return Policy(spec, settings, "squashed")

    def __init__(self, context: Context, settings: SACSettings) -> None:
        super().__init__(context, settings)
        spec, device = context.spec, context.device
        outputs = sum(spec.discrete_branches) or 1
        self.critics = self.make_critics(2, spec.continuous_actions, outputs)
        self.shares_body = settings.architecture == "standard"
        has_value = settings.value_network or not self.shares_body
        self.value = self.make_critics(1, 0, 1) if has_value else None
        source = self.value or self.critics
        self.target = Target(source, settings, source.duplicate())
        sizes = {"Continuous": spec.continuous_actions, "Discrete": spec.discrete_branches}
        start = math.log(settings.temperature)
        self.log_temperatures = nn.ParameterDict(
            {kind: nn.Parameter(torch.tensor(start)) for kind, size in sizes.items() if size}
        ).to(device)
        self.networks |= {"critics": self.critics, "target": self.target}
        self.networks["log_temperatures"] = self.log_temperatures

        # Only the critics train a body that they share. The actor reads its features.
        add, rate = self.add_optimizer, settings.learning_rate
        critic_parameters, actor = self.critics.shared_parameters(), self.policy.actor
        critic_parameters += self.policy.body_parameters() if self.shares_body else []
        self.critic_optimizers = [
            add("critic_optimizer", critic_parameters, rate),
            *self.add_head_optimizers("critic_optimizer", self.critics.signal_heads, rate),
        ]
        self.actor_optimizer = add(
            "actor_optimizer", (actor if self.shares_body else self.policy).parameters(), rate
        )
        temperatures = self.log_temperatures.parameters()
        self.temperature_optimizer = add("temperature_optimizer", temperatures, rate)
        if self.value:
            self.networks["value"] = self.value
            self.value_optimizers = [
                add("value_optimizer", self.value.shared_parameters(), rate),
                *self.add_head_optimizers("value_optimizer", self.value.signal_heads, rate),
            ]

    def controller(self) -> Controller:
        groups = self.settings.group_credit
        return Controller(self.policy, explore=True, warmup=self.warmup, tracks_groups=groups)

    def update(self) -> None:
        for _ in range(self.schedule.take()):
            if self._is_imported:
                self._adopt_imported()
            batch = self.sample()
            metrics, errors = self.run_step(self.learn, batch)
            self.target.step()
            self.finish_update(batch, metrics, errors)

    def sample(self) -> ReplayBatch:
        """The critics of mlagents-learn count each step's entropy, so with those, an n-step return
        includes that of the steps in between."""
        batch, n_step = super().sample(), self.settings.n_step
        if self.shares_body or n_step == 1:
            return batch
        steps, counted = self.replay.steps_within(batch, n_step)
        later = map_tensors(lambda x: x[len(batch.rows) :], (steps.observations, steps.forbidden))
        bonuses = self.run_step(self._entropy_bonuses, later).view(n_step - 1, -1)
        sums = self.gamma_powers[:, 1:-1] @ (bonuses * self.tensor(counted[1:]))
        return batch._replace(rewards=batch.rewards + sums)

    def learn(self, batch: ReplayBatch) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. Returns metrics and TD errors."""
        features, states = self.policy.encode(batch.observations, batch.windows)
        seen = Observed(features, batch.observations, batch.windows)
        if states is not None:
            if isinstance(self.target.network, MLAgentsCritics):
                states = self.target.network.memory_after(seen)
            batch = batch.with_next_memory(states)

        # J(Q) = E[(Q(s, a) − r − γ^k V̄(s'))²]
        errors = self.critic_errors(seen, batch)
        critic_losses = self.critic_losses(errors, batch.weights)
        minimize(critic_losses.sum(), self.critic_optimizers)
        metrics = {"Losses/Q1 Loss": critic_losses[0], "Losses/Q2 Loss": critic_losses[1]}

        # J(π) = E[α log π(a|s) − Q(s, a)]. The losses below share no parameter with it, so one
        # backward pass serves them all.
        seen = seen.detach() if self.shares_body else seen
        soft = self.soft_values(self.critics, seen, batch.forbidden)
        means = soft.values.mean(dim=1)
        metrics |= self.value_metrics(means)
        loss = metrics["Losses/Policy Loss"] = -self.mean_of_streams(means, 0)
        optimizers = [self.actor_optimizer]
        if self.value:  # J(V) = E[(V(s) − min Q(s, a) + α log π(a|s))²]
            misses = self.value.estimate(seen).squeeze(3) - soft.values.detach()
            metrics["Losses/Value Loss"] = self.critic_losses(misses, batch.weights).squeeze(0)
            loss = loss + metrics["Losses/Value Loss"]
            optimizers += self.value_optimizers
        entropies = {kind: each.detach().mean() for kind, each in soft.entropies.items()}
        if self.settings.learn_temperature:
            loss = loss + self.temperature_loss(entropies, batch.forbidden)
            optimizers.append(self.temperature_optimizer)
        if self.context.mlagents_logs:
            metrics[ENTROPY_TAG] = self.policy.mlagents_entropy(soft.outputs, batch.forbidden)
        else:
            metrics[ENTROPY_TAG] = _total(*entropies.values())
        minimize(loss, optimizers)
        return metrics, self.mean_of_streams(errors, 1)

    def soft_values(self, critics: Critics, seen: Observed, forbidden: Tensor) -> SoftValues:
        """V(s) = min Q(s, a) + α H, with a fresh continuous a ~ π, averaged over discrete ones."""
        outputs = self.policy(seen.features)
        actions, probabilities, entropies = self.draw(outputs, forbidden)
        values = critics.estimate(seen, actions)  # [2, streams, batch, discrete actions or 1]
        if probabilities is not None:
            values = (probabilities * values).sum(3, keepdim=True) / len(self.policy.branches.sizes)
        values = _total(torch.minimum(*values.squeeze(3)), *self.bonuses(entropies))
        return SoftValues(values, entropies, outputs)

    def draw(
        self, outputs: Outputs, forbidden: Tensor
    ) -> tuple[Tensor | None, Tensor | None, dict[str, Tensor]]:
        """Continuous actions, the probabilities of the discrete ones, and each kind's entropy."""
        actions, probabilities, entropies = None, None, {}
        if "Continuous" in self.log_temperatures:
            actions, log_probabilities = sample_squashed(outputs)
            entropies["Continuous"] = -log_probabilities
        if "Discrete" in self.log_temperatures:
            logs = self.policy.branches.log_probabilities(outputs.scores, forbidden)
            probabilities = logs.exp()
            entropies["Discrete"] = -(probabilities * logs).sum(dim=1)
        return actions, probabilities, entropies

    def bonuses(self, entropies: dict[str, Tensor]) -> list[Tensor]:
        """α H, for each kind of action."""
        return [self.log_temperatures[kind].detach().exp() * h for kind, h in entropies.items()]

    def critic_errors(self, seen: Observed, batch: ReplayBatch) -> Tensor:
        """Q(s, a) − r − γ^k V̄(s'), as [2, streams, batch]."""
        with torch.no_grad():
            following = Observed(seen.features[:0], batch.next_observations)
            if self.shares_body:  # or nothing reads the policy's features
                following = self.read(batch.next_observations)
            if self.value:
                next_values = self.target.network.estimate(following)[0, :, :, 0]
            else:
                soft = self.soft_values(self.target.network, following, batch.next_forbidden)
                next_values = soft.values
            targets = batch.rewards + self.discounts(batch) * next_values
        estimates = self.critics.estimate(seen, batch.continuous_actions)
        if self.policy.branches.sizes:
            estimates = self.policy.branches.pick(estimates, batch.discrete_actions).mean(dim=3)
        return estimates.flatten(2) - targets

    def temperature_loss(self, entropies: dict[str, Tensor], forbidden: Tensor) -> Tensor:
        """J(α) = log α (H − H̄), so α falls while the entropy is above its target."""
        settings = self.settings
        targets: dict[str, Tensor | float] = {
            "Continuous": settings.target_entropy_per_action * self.context.spec.continuous_actions
        }
        if "Discrete" in entropies:
            largest = self.policy.branches.largest_entropy(forbidden).mean()
            targets["Discrete"] = settings.target_entropy_fraction * largest
        return _total(*(self.log_temperatures[k] * (h - targets[k]) for k, h in entropies.items()))

    def state_values(self, observations: list[Tensor], forbidden: Tensor) -> Tensor | None:
        if self.policy.memory_size and not self.shares_body:  # the critics' memory is not known
            return None
        return self.soft_values(self.critics, self.read(observations), forbidden).values[0]

    def value_layers(self) -> list[nn.Module]:
        networks = self.critics, self.value, self.target.network
        return [head for each in networks if each for head in each.heads]

    def passes_per_row(self, first: Transitions | None) -> int:
        return 2 if self.settings.architecture == "standard" else 4

    def rescale_values(self, ratio: float) -> None:
        if self._is_imported:  # they are in the scene's units until the first update
            return
        super().rescale_values(ratio)
        if self.settings.learn_temperature:  # it is in the rewards' units too
            for log_temperature in self.log_temperatures.values():
                log_temperature.data.add_(math.log(ratio))

    def follow_schedules(self) -> None:
        super().follow_schedules()
        if not self.settings.learn_temperature:  # the setting beats a loaded value
            for log_temperature in self.log_temperatures.values():
                log_temperature.data.fill_(math.log(self.settings.temperature))

    def metrics(self) -> dict[str, float]:
        metrics = super().metrics()
        if self.context.mlagents_logs:  # it reports half the squared error
            metrics |= {tag: metrics[tag] / 2 for tag in CRITIC_LOSS_TAGS if tag in metrics}
        if self._is_imported:  # the temperatures are not known yet
            return metrics
        return metrics | {
            f"Policy/{kind} Entropy Coeff": log_temperature.exp().item()
            for kind, log_temperature in self.log_temperatures.items()
        }

    # Going on from a checkpoint of mlagents-learn.

    def load_mlagents(self, modules: Mapping[str, Any]) -> None:
        if "Optimizer:q_network" in modules:  # or another algorithm wrote it
            self._load_mlagents_critics(modules)
            # Its actor's loss sums Q over the branches, and twice over beside continuous actions.
            times = max(len(self.policy.branches.sizes), 1) * len(self.log_temperatures)
            adam = modules.get("Optimizer:policy_optimizer")
            load_moments(self.actor_optimizer, self.policy.load_mlagents, modules["Policy"], adam)
            _scale_moments(self.actor_optimizer, 1 / times)
        super().load_mlagents(modules)

    def _load_mlagents_critics(self, modules: Mapping[str, Any]) -> None:
        critics, value, target = self.critics, self.value, self.target.network
        assert isinstance(critics, MLAgentsCritics) and isinstance(value, MLAgentsCritics)
        assert isinstance(target, MLAgentsCritics)

        def load(state: State) -> None:
            critics.load_mlagents(state, ("q1_network.", "q2_network."))
            value.load_mlagents(state)

        # One Adam trains all three, whose sensors the state dicts list twice.
        both = {**modules["Optimizer:q_network"], **modules.get("Optimizer:value_network", {})}
        weights = {key: each for key, each in both.items() if "body.processors." not in key}
        for optimizer in self.critic_optimizers + self.value_optimizers:
            load_moments(optimizer, load, weights, modules.get("Optimizer:value_optimizer"))
            _scale_moments(optimizer, 2)  # it minimises half the squared error
        load(weights)
        target.load_mlagents(modules.get("Optimizer:target_network", {}))

    def store(self, transitions: Transitions) -> None:
        if self._is_imported and len(transitions) and not self.replay.transition_count:
            logger.info(
                "The checkpoint of mlagents-learn holds no replay buffer, so '%s' first plays up "
                "to %s steps to refill it.",
                *(self.context.behavior, f"{self.refill:,}"),
            )
        super().store(transitions)

    @property
    def refill(self) -> int:
        if not self._is_imported:
            return super().refill
        size, tenth = self.settings.batch_size, self.context.max_steps // 10
        return max(super().refill, _FEWEST_BATCHES * size, min(tenth, _MOST_BATCHES * size))

    def implied_temperatures(self) -> dict[str, float]:
        """Those at which the policy is best for its critics, on the states in replay.

        Let t make the policy more random, by adding to log σ or by shrinking the scores. At its
        best, dQ/dt + α dH/dt = 0.
        """
        slopes = {
            kind: torch.zeros(2, device=self.context.device) for kind in self.log_temperatures
        }
        for _ in range(_FEWEST_BATCHES):
            batch = self.sample()
            features, _ = self.policy.encode(batch.observations, batch.windows)
            seen = Observed(features, batch.observations, batch.windows)
            values, entropies, outputs = self.soft_values(self.critics, seen, batch.forbidden)
            plain = self.mean_of_streams(values - _total(*self.bonuses(entropies)), 0)
            for kind, entropy in entropies.items():
                moved = outputs.scores if kind == "Discrete" else outputs.log_deviations
                direction = -moved.detach() if kind == "Discrete" else 1
                for index, each in enumerate((plain, entropy)):
                    (gradient,) = torch.autograd.grad(each.sum(), moved, retain_graph=True)
                    slopes[kind][index] += (gradient * direction).sum()
        return {kind: (-value / entropy).item() for kind, (value, entropy) in slopes.items()}

    @property
    def _is_imported(self) -> bool:
        return not self.shares_body and bool(self.critics.is_imported)

    def _adopt_imported(self) -> None:
        """Once replay is refilled, it shows the size of rewards and the temperature."""
        self.critics.get_buffer("is_imported").fill_(False)
        if (scale := self.reward_scaler.scale) != 1:
            self.rescale_values(scale)
        if not self.settings.learn_temperature:
            return
        # A policy that lags far behind its critics implies too much, or nothing.
        most = self.settings.temperature
        for kind, implied in self.implied_temperatures().items():
            temperature = most if math.isnan(implied) else min(max(implied, most / 1000), most)
            self.log_temperatures[kind].data.fill_(math.log(temperature))
            logger.info(
                "mlagents-learn does not save the %s entropy coefficient, so '%s' starts to learn "
                "with %.2g, which suits the loaded weights.",
                *(kind.lower(), self.context.behavior, temperature),
            )

    @torch.no_grad()
    def _entropy_bonuses(self, states: tuple[list[Tensor], Tensor]) -> Tensor:
        outputs = self.policy(self.read(states[0]).features)
        return _total(*self.bonuses(self.draw(outputs, states[1])[2]))


def _scale_moments(optimizer: Optimizer, factor: float) -> None:
    """For gradients that are so many times as large."""
    state = optimizer.state_dict()
    for mean, square in zip(state["means"], state["squares"], strict=True):
        mean.mul_(factor)
        square.mul_(factor**2)


def _total(first: Tensor, *others: Tensor) -> Tensor:
    return sum(others, first)
