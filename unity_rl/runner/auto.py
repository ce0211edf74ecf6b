"""For ``auto``: watching the scene under random actions, and storing what is chosen from that."""

import contextlib
import dataclasses
import logging
import math
import statistics
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from unity_rl.algorithms.registry import choose_algorithm
from unity_rl.errors import InputError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import temporary_pool
from unity_rl.rollout.collector import Collector, Controller, Experience
from unity_rl.rollout.exploration import HeldActions, RandomPolicy
from unity_rl.runner.context import RunContext
from unity_rl.runner.episodes import beside_training
from unity_rl.settings.algorithms import AutoSettings, LearningSettings
from unity_rl.settings.auto import Survey, choose, describe, needs_reward
from unity_rl.storage.run_settings import store_changed_settings
from unity_rl.types import Spec, Steps

_LEAST_ROUNDS, _ENOUGH_ROUNDS, _ENOUGH_STEPS = 16, 128, 400
# Without a reward by then, a behaviour is taken to need help with exploring. However many
# agents share the steps, each needs some rounds in which to earn one.
_MOST_ROUNDS, _MOST_STEPS, _ROUNDS_TO_EARN = 5000, 20_000, 256
_SECONDS_BEFORE_SAYING = 5.0
_EPSILON = 0.3
_MOST_PIXEL_VALUES, _MOST_IMAGES = 2**24, 128
_LEAST_AGENTS, _RESETS = 4, 8  # fewer agents show too few layouts, so resets add some
_CONTRAST = 0.15  # at which a pixel stands out, of the range from black to white

logger = logging.getLogger(__name__)


class AutoChooser:
    def __init__(
        self, context: RunContext, trained: Callable[[str], LearningSettings | None]
    ) -> None:
        """``trained`` gives the settings of a behaviour's starting weights."""
        self._context = context
        self._settings = context.settings
        self._trained = trained
        self._surveys: dict[str, Survey] = {}

    def survey(self, refuse: Callable[[str], None]) -> None:
        """Play at random, and choose for the behaviours that appear, unless ``refuse`` raises.

        A repeat from stored choices plays the same steps, which leaves the game in the same state.
        """
        context, settings = self._context, self._settings
        if not settings.has_auto or (context.folder.resumed and settings.auto_choices):
            return
        with contextlib.ExitStack() as stack:
            pool, players = cast(EnvPool, context.pool), 1
            if context.options.ray is not None:  # whose actors need a policy to play at all
                own = beside_training(settings, 1, settings.seed or 0)
                options = {"check_stop": context.check_stop, "channels": context.options.channels}
                pool, players = (
                    stack.enter_context(temporary_pool(own, **options)),
                    settings.worker_count,
                )
            pool.set_parameters(context.curriculum.samplers)
            observers, seconds = self._play(pool, refuse)
            teams = {team for streams in pool.teams.values() for team in streams.values()}
            for name, observer in observers.items():
                survey = observer.survey(seconds / players)
                has_rivals = len(teams) > 1 and not context.options.inference
                self._surveys[name] = dataclasses.replace(survey, has_rivals=has_rivals)
                self.choose(name, pool.specs[name])

    def choose(self, name: str, spec: Spec) -> None:
        """Unless the behaviour has its algorithm already."""
        settings = self._settings
        given = settings.for_behavior(name).algorithm
        if not isinstance(given, AutoSettings):
            return
        survey = self._surveys.get(name, Survey())
        trained = self._trained(name)
        has_encoder = bool(self._context.options.encoder or (trained and trained.encoder))
        settings.auto_choices[name], reasons = choose(spec, survey, given, trained, has_encoder)
        if problem := settings.choice_problem(name):
            del settings.auto_choices[name]
            raise InputError(f"{problem}.")
        store_changed_settings(settings, self._context.folder)
        chosen = describe(settings.for_behavior(name).algorithm, settings.plays_itself(name))
        *first, last = reasons
        why = f"{', '.join(first)}, and {last}" if first else last
        logger.info("For '%s', auto chose %s.\nThat is because %s.", name, chosen, why)

    def _play(
        self, pool: EnvPool, refuse: Callable[[str], None]
    ) -> tuple[dict[str, "Observer"], float]:
        """With the seconds that it took, less those of starting and of rare long pauses."""
        observers: dict[str, Observer] = {}
        seed = self._settings.seed or 0

        def add(name: str, spec: Spec) -> Controller:
            refuse(name)
            choose_algorithm("ppo", name, spec)  # which refuses only what nothing can learn
            observers[name] = Observer(spec)
            noise = None if spec.continuous_actions else HeldActions(spec, _EPSILON, seed)
            return Controller(RandomPolicy(spec, seed + 1), explore=False, noise=noise)

        collector = Collector(pool, add, self._settings.max_episode_steps)
        collector.reset()
        durations: list[float] = []
        rounds, say_at = 0, math.inf
        while not (observers and all(self._has_seen(*each, rounds) for each in observers.items())):
            collected = collector.collect()
            for name, experience in collected.items():
                observers[name].add(collector.batches[name], experience)
            rounds += any(each.steps for each in collected.values())
            durations.append(sum(collector.seconds.values()))
            if len(durations) == 1:
                say_at = time.monotonic() + _SECONDS_BEFORE_SAYING
            elif time.monotonic() > say_at:
                say_at = math.inf
                logger.info(
                    "auto is playing at random to see what the scene needs. That takes %s rounds "
                    "of decisions at most.",
                    f"{_MOST_ROUNDS:,}",
                )
            self._context.check_stop()
        for _ in range(_RESETS * any(each.lacks_layouts for each in observers.values())):
            collector.reset()
            for name in collector.collect():
                observers[name].add_layouts(collector.batches[name])
        pool.take_statistics()
        longest = 3 * np.quantile(durations, 0.75)
        return observers, float(np.minimum(durations, longest).sum())

    def _has_seen(self, name: str, observer: "Observer", rounds: int) -> bool:
        if rounds < _LEAST_ROUNDS or (rounds < _ENOUGH_ROUNDS and observer.steps < _ENOUGH_STEPS):
            return False
        own = self._settings.per_behavior.get(name, self._settings)  # as before any choice
        if not isinstance(own.algorithm, AutoSettings) or own.is_frozen or observer.found_reward:
            return True
        is_waiting = needs_reward(own.algorithm, self._trained(name))
        has_tried = observer.steps >= _MOST_STEPS and observer.rounds >= _ROUNDS_TO_EARN
        return not is_waiting or has_tried or rounds >= _MOST_ROUNDS


class Observer:
    """Gathers one behaviour's ``Survey``."""

    def __init__(self, spec: Spec) -> None:
        self.steps = self.rounds = self._most_agents = 0
        self.has_groups = False
        self._images: dict[int, list[np.ndarray]] = {
            index: [] for index, sensor in enumerate(spec.sensors) if sensor.is_image
        }
        self._layouts: dict[int, list[np.ndarray]] = {index: [] for index in self._images}
        # The lowest and the highest so far.
        self._rewards = self._last_rewards = self._lengths = (math.inf, -math.inf)

    def add(self, steps: Steps, experience: Experience) -> None:
        transitions = experience.transitions
        self.steps += experience.steps
        self.rounds += bool(experience.steps)
        self._most_agents = max(self._most_agents, steps.decision_count)
        self.has_groups |= bool(steps.group_ids.any())
        ended = transitions.terminated | transitions.truncated
        self._rewards = _widened(self._rewards, transitions.rewards[~ended])
        self._last_rewards = _widened(self._last_rewards, transitions.rewards[ended])
        if transitions.terminated.any():
            self._lengths = _widened(
                self._lengths, np.array([e.length for e in experience.episodes])
            )
        _keep_images(self._images, steps)

    @property
    def lacks_layouts(self) -> bool:
        """Within one episode, objects that stand still cannot be told from the background."""
        return bool(self._images) and self._most_agents < _LEAST_AGENTS

    def add_layouts(self, steps: Steps) -> None:
        """The first steps after a reset."""
        _keep_images(self._layouts, steps)

    @property
    def found_reward(self) -> bool:
        """Whether anything that the agents did made a difference.

        An episode's last step may be a short one, which earns only a part of the usual reward.
        """
        low, high = self._rewards
        if low > high:  # every step has ended an episode
            low, high = self._last_rewards
        margin = 1e-3 * max(abs(low), abs(high))
        lowest, highest = self._last_rewards
        ends_differ = lowest < min(low, 0) - margin or highest > max(high, 0) + margin
        return high - low > margin or ends_differ or self._lengths[1] - self._lengths[0] > 1

    def survey(self, seconds: float) -> Survey:
        samples = filter(None, (*self._images.values(), *self._layouts.values()))
        objects = max((count_objects(np.stack(each)) for each in samples), default=0)
        per_step = seconds / self.steps if self.steps else 0.0
        # One that seldom decides has had too few steps to show that it lacks a reward.
        has_reward = self.found_reward or self.steps < _ENOUGH_STEPS
        return Survey(self.steps, per_step, self.has_groups, False, has_reward, objects)


def count_objects(images: np.ndarray) -> float:
    """How many separate things typically stand out from what [count, channels, height, width]
    images have in common. Each is counted by its first pixel, which has none before or above it."""
    values = images / np.float32(255) if images.dtype == np.uint8 else np.nan_to_num(images)
    stands_out = (np.abs(values - np.median(values, axis=0)) > _CONTRAST).any(axis=1)
    padded = np.pad(stands_out, ((0, 0), (1, 0), (1, 1)))
    earlier = padded[:, 1:, :-2] | padded[:, :-1, :-2] | padded[:, :-1, 1:-1] | padded[:, :-1, 2:]
    return statistics.median((stands_out & ~earlier).sum(axis=(1, 2)).tolist())


def _keep_images(images: dict[int, list[np.ndarray]], steps: Steps) -> None:
    for index, kept in images.items():
        batch = steps.observations[index]
        room = min(_MOST_IMAGES, _MOST_PIXEL_VALUES // batch[0].size + 1) - len(kept)
        kept.extend(batch[:: math.ceil(len(batch) / 8)][:room].copy())


def _widened(bounds: tuple[float, float], values: np.ndarray) -> tuple[float, float]:
    if not len(values):
        return bounds
    return min(bounds[0], float(values.min())), max(bounds[1], float(values.max()))
