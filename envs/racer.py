"""A racing game that can be broken on purpose. Run it with ``python -m unity_rl.envs.racer``."""

import dataclasses
import sys

import numpy as np

from .player import main
from .scene import Behavior, Outcome
from .settings import Parameters

INNER, OUTER = 8.0, 12.0  # the radii of the track's walls
RAY_ANGLES, RAY_LENGTH = np.radians([-90, -50, -20, 0, 20, 50, 90]), 12.0
TOP_SPEED = 0.4  # for each tick


class Racer:
    """A car is paid for its progress round a ring, and a wall ends its episode."""

    behavior = Behavior(
        name="Racer?team=0", continuous_actions=2, decision_period=1, max_step=300, parameters=()
    )
    progress_reward, tick_cost, crash_cost = 0.1, 0.0, 1.0  # the first for each unit driven
    lock = 0.15  # radians for each tick, at full steering
    least_speed = 0.0

    def __init__(self, agents: int, random: np.random.Generator, parameters: Parameters) -> None:
        self._random = random
        self.places = np.zeros(agents, complex)
        self.headings, self.speeds = np.zeros((2, agents))

    def reset(self, agents: np.ndarray) -> None:
        angles = self._random.uniform(0, 2 * np.pi, len(agents))
        self.places[agents] = self._random.uniform(9, 11, len(agents)) * np.exp(1j * angles)
        self.headings[agents] = angles + np.pi / 2 + self._random.uniform(-0.3, 0.3, len(agents))
        self.speeds[agents] = self.least_speed

    def observe(self) -> list[np.ndarray]:
        return [self.rays(), self.speeds[:, None] / TOP_SPEED]

    def rays(self) -> np.ndarray:
        """|place + t · direction| = radius has the roots t = −b ± √(b² − |place|² + radius²)."""
        places = self.places[:, None]
        b = (places * np.exp(-1j * (self.headings[:, None] + RAY_ANGLES))).real
        inner, outer = (b**2 - abs(places) ** 2 + radius**2 for radius in (INNER, OUTER))
        distances = np.where((inner > 0) & (b < 0), -np.sqrt(abs(inner)), np.sqrt(abs(outer))) - b
        return (distances / RAY_LENGTH).clip(0, 1)

    def controls(self, actions: np.ndarray) -> np.ndarray:
        """[steering, throttle], each [agents]."""
        return actions.clip(-1, 1).T

    def act(self, actions: np.ndarray) -> Outcome:
        steering, throttle = self.controls(actions)
        self.headings += self.lock * steering
        self.speeds = (self.speeds + 0.04 * throttle).clip(self.least_speed, TOP_SPEED)
        moved = self.places + self.speeds * np.exp(1j * self.headings)
        progress = np.angle(moved / self.places) * (INNER + OUTER) / 2
        crashed = (abs(moved) < INNER) | (abs(moved) > OUTER)
        self.places = np.where(crashed, self.places, moved)
        rewards = self.progress_reward * progress - self.tick_cost - self.crash_cost * crashed
        return Outcome(rewards, crashed)

    def simulate(self) -> np.ndarray:
        return np.zeros(len(self.places))


class NoReward(Racer):
    progress_reward = crash_cost = 0.0


class Blind(Racer):
    def rays(self) -> np.ndarray:
        return np.ones((len(self.places), len(RAY_ANGLES)))


class BlackCamera(Racer):
    def observe(self) -> list[np.ndarray]:
        return [np.zeros((len(self.places), 3, 20, 20), np.uint8), *super().observe()]


class Endless(Racer):
    behavior = dataclasses.replace(Racer.behavior, max_step=2**62)

    def act(self, actions: np.ndarray) -> Outcome:
        rewards, crashed = super().act(actions)
        return Outcome(rewards, np.zeros_like(crashed))


class TimePenalty(Racer):
    tick_cost, crash_cost = 0.5, 0.0


class CrashPenalty(Racer):
    progress_reward, crash_cost = 0.001, 100.0


class DeadSteering(Racer):
    lock = 0.0


class WeakSteering(Racer):
    """The car rolls on too fast for the bend."""

    lock, least_speed = 0.01, 0.3


class WeakKeys(WeakSteering):
    """The same, driven with keys: left, right or none."""

    behavior = dataclasses.replace(Racer.behavior, continuous_actions=0, discrete_branches=(3,))

    def controls(self, actions: np.ndarray) -> np.ndarray:
        return np.stack([np.array([1, -1, 0])[actions[:, 0].astype(int)], 0 * actions[:, 0]])


FAULTS = {
    "no-reward": NoReward,
    "blind": Blind,
    "black-camera": BlackCamera,
    "endless": Endless,
    "time-penalty": TimePenalty,
    "crash-penalty": CrashPenalty,
    "dead-steering": DeadSteering,
    "weak-steering": WeakSteering,
    "weak-keys": WeakKeys,
}

if __name__ == "__main__":
    sys.exit(main(Racer, default_agents=16, faults=FAULTS))
