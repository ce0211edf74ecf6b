import numpy as np
import pytest
from support import vector_spec

from unity_rl.algorithms.off_policy import UpdateSchedule
from unity_rl.pools.gym import GymPool, make_environment
from unity_rl.rollout.collector import Collector, Controller
from unity_rl.rollout.exploration import ContinuousNoise, EpsilonNoise, Warmup
from unity_rl.settings.algorithms import NoiseSettings, WarmupSettings
from unity_rl.types import Actions

AGENTS = 20_000
NO_MASKS = np.zeros((AGENTS, 0), bool)


def draws(count=1, **settings):
    warmup = Warmup(vector_spec(), WarmupSettings(steps=10**9, **settings), seed=0)
    noise = np.zeros((AGENTS, 1), np.float32)
    return [warmup.act(NO_MASKS, noise, np.arange(AGENTS)).continuous[:, 0] for _ in range(count)]


def test_uniform_actions_fill_the_range():
    (actions,) = draws()
    assert np.quantile(actions, [0, 0.25, 1]) == pytest.approx([-1, -0.5, 1], abs=0.02)


def test_gaussian_actions_are_clipped():
    (actions,) = draws(distribution="gaussian")
    assert np.abs(actions).max() == 1
    assert (np.abs(actions) == 1).mean() == pytest.approx(0.3173, abs=0.01)


def test_ou_noise_has_its_known_deviation_and_correlation():
    series = draws(60, distribution="gaussian", gaussian_sigma=0, ou_sigma=0.1, ou_theta=0.2)
    assert series[0].std() == pytest.approx(0.1, rel=0.03)
    assert series[-1].std() == pytest.approx(0.1 / np.sqrt(1 - 0.8**2), rel=0.03)
    assert np.corrcoef(series[-2], series[-1])[0, 1] == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("episodes", "sigma"), [(0, 0.2), (2, 0.05), (50, 0.01)])
@pytest.mark.parametrize(("kind", "growth"), [("gaussian", 1), ("ou", np.hypot(1, 0.85))])
def test_action_noise_decays_per_episode_to_its_floor(episodes, sigma, kind, growth):
    noise = ContinuousNoise(NoiseSettings(kind=kind, sigma=0.2, decay=0.5, floor=0.01), seed=0)
    noise.episodes = episodes
    state = np.zeros((AGENTS, 1), np.float32)
    for _ in range(2):
        actions = Actions.zeros(AGENTS, vector_spec())
        noise.perturb(actions, NO_MASKS, state, np.arange(AGENTS))
    assert actions.continuous.std() == pytest.approx(sigma * growth, rel=0.03)


def test_epsilon_strays_uniformly_among_allowed_actions():
    actions = Actions.zeros(AGENTS, vector_spec(1, 0, (3,)))
    forbidden = np.tile([False, True, False], (AGENTS, 1))
    EpsilonNoise((3,), 0.4, seed=0).perturb(actions, forbidden, None, None)
    counts = np.bincount(actions.discrete[:, 0])
    assert counts[1] == 0
    assert counts[2] / AGENTS == pytest.approx(0.2, abs=0.01)


def test_warmup_lasts_exactly_the_stated_steps():
    class Constant:
        memory_size = 0

        def act(self, observations, forbidden, explore):
            actions = Actions.zeros(len(forbidden), vector_spec())
            actions.continuous[:] = 0.5
            return actions

    pool = GymPool("Pendulum", lambda: make_environment("Pendulum-v1"), copies=4, seed=0)
    warmup = Warmup(vector_spec(), WarmupSettings(steps=10), seed=0)
    collector = Collector(pool, lambda name, spec: Controller(Constant(), True, warmup))
    collector.reset()
    batches = [collector.collect()["Pendulum"].transitions for _ in range(6)]
    actions = np.concatenate([batch.continuous_actions[:, 0] for batch in batches])
    assert (actions != 0.5).tolist() == [True] * 10 + [False] * 10


@pytest.mark.parametrize("batch", [1, 8, 200])
@pytest.mark.parametrize(("warmup_rate", "expected"), [(None, 70), (100, 73), (0.5, 670)])
def test_updates_are_counted_per_transition(batch, warmup_rate, expected):
    schedule = UpdateSchedule(10, WarmupSettings(steps=300, steps_per_update=warmup_rate))
    updates = 0
    for _ in range(1000 // batch):
        schedule.add(batch, can_update=True)
        updates += schedule.take()
    assert updates == expected


def test_nothing_is_owed_for_the_time_before_replay_held_a_batch():
    schedule = UpdateSchedule(10, WarmupSettings(steps=0))
    schedule.add(500, can_update=False)
    schedule.add(20, can_update=True)
    assert schedule.take() == 2
