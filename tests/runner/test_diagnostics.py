"""Each broken racer gets its warning, and a healthy game gets none."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from support import read_summary, track, vector_spec

import unity_rl
from unity_rl.envs import racer
from unity_rl.envs.settings import Parameters
from unity_rl.pools.opening import STANDINS
from unity_rl.rollout.collector import Experience
from unity_rl.rollout.tracker import Tracker
from unity_rl.runner.diagnostics import Diagnostics
from unity_rl.runner.trends import Trends
from unity_rl.settings.algorithms import SACSettings
from unity_rl.types import Actions, Sensor, Spec, Steps

AGENTS = 64


def at_random(scene, random, step):
    if scene.behavior.discrete_branches:
        return random.integers(3, size=(AGENTS, 1))
    return random.uniform(-1, 1, (AGENTS, 2))


def learned(policy):
    """It plays at random at first."""
    return lambda scene, random, step: (at_random if step < 8000 else policy)(scene, random, step)


def constant(*action):
    return learned(lambda *_: np.tile(action, (AGENTS, 1)))


@learned
def drives(scene, random, step):
    """At full throttle, which is no fault."""
    rays = scene.rays()
    return np.column_stack([4 * (rays[:, 5] - rays[:, 1]), np.ones(AGENTS)])


def diagnose(scene_type, steps, policy=at_random):
    """Play the scene in this process, and return its diagnostics."""
    random, behavior = np.random.default_rng(0), scene_type.behavior
    scene = scene_type(AGENTS, random, Parameters(()))
    scene.reset(everyone := np.arange(AGENTS))
    sensors = tuple(
        Sensor(f"s{n}", each.shape[1:], "uint8" if each.ndim == 4 else "float32")
        for n, each in enumerate(scene.observe())
    )
    spec = Spec(sensors, behavior.continuous_actions, behavior.discrete_branches)
    diagnostics = Diagnostics("Car", spec, trends=Trends(spec, SACSettings()))
    tracker, ticks = Tracker(spec), np.zeros(AGENTS, int)

    def tell(agents, rewards, ended, truncated, chosen):
        seen = tuple(
            a[agents].astype(s.dtype) for a, s in zip(scene.observe(), sensors, strict=True)
        )
        count, none = len(agents), np.zeros(len(agents), np.float32)
        masks = np.zeros((count, sum(spec.discrete_branches)), bool)
        told = Steps(
            *(agents, seen, rewards[agents].astype(np.float32), np.full(count, ended)),
            *(truncated[agents], masks, none.astype(np.int32), none),
        )
        split = spec.continuous_actions
        actions = Actions(chosen[:, :split].astype(np.float32), chosen[:, split:].astype(int))
        outcomes = tracker.record(told, tracker.match(told), actions)
        diagnostics.add(Experience(len(chosen), *outcomes, agents=tracker.agents.counts))

    rewards = np.zeros(AGENTS)
    for step in range(0, steps, AGENTS):
        chosen = policy(scene, random, step)
        tell(everyone, rewards, False, np.zeros(AGENTS, bool), chosen)
        (rewards, crashed), ticks = scene.act(chosen), ticks + 1
        if len(over := np.flatnonzero(crashed | (ticks >= behavior.max_step))):
            tell(over, rewards, True, ~crashed, chosen[:0])
            scene.reset(over)
            ticks[over] = 0
    return diagnostics


def kinds(diagnostics):
    return [each.kind for each in diagnostics.findings]


@pytest.mark.parametrize(
    ("fault", "steps", "policy", "kind", "words"),
    [
        ("no-reward", 70_000, at_random, "no_reward", "AddReward"),
        ("blind", 34_000, at_random, "constant_sensor", "'s0': none of its 7 values"),
        ("black-camera", 34_000, at_random, "blank_camera", "a black picture"),
        ("endless", 325_000, at_random, "no_ending", "Max Step"),
        ("dead-steering", 20_000, at_random, "no_effect", "ContinuousActions[0]"),
        ("time-penalty", 40_000, constant(-1, 1), "ends_early", "end its episodes as soon"),
        ("crash-penalty", 110_000, constant(0, -1), "does_nothing", "0% of the rewards"),
        ("weak-steering", 110_000, constant(1, 0), "stuck_action", "action 0 near its limit of 1"),
        ("weak-keys", 130_000, constant(0), "entropy_collapse", "raise algorithm.target_entropy"),
    ],
)
@pytest.mark.slow
def test_each_fault_is_warned_of_once(fault, steps, policy, kind, words, caplog):
    diagnostics = diagnose(racer.FAULTS[fault], steps, policy)
    assert kinds(diagnostics) == [kind]
    assert words in diagnostics.findings[0].message
    assert len(caplog.records) == 1


@pytest.mark.parametrize("policy", [at_random, drives])
@pytest.mark.slow
def test_a_healthy_racer_is_not_warned_of(policy, caplog):
    assert not diagnose(racer.Racer, 200_000, policy).doubts
    assert not caplog.records


def test_a_dead_branch_is_found_beside_a_live_one_but_a_trigger_is_not_suspected():
    class Keys(racer.Racer):
        behavior = dataclasses.replace(
            racer.Racer.behavior, continuous_actions=0, discrete_branches=(3, 3, 2)
        )

        def controls(self, actions):
            return np.stack([np.zeros(AGENTS), actions[:, 1] - 1.0])

    found = diagnose(
        Keys, 20_000, lambda _, random, __: random.integers((3, 3, 2), size=(AGENTS, 3))
    )
    assert ["DiscreteActions[0]" in each.message for each in found.findings] == [True]


def test_an_effect_that_comes_late_counts():
    pending = [np.zeros((AGENTS, 2))] * 5

    class Late(racer.Racer):
        def controls(self, actions):
            pending.append(actions)
            return pending.pop(0).T

    assert not diagnose(Late, 20_000).findings


def test_an_action_that_serves_only_in_rare_moments_is_not_warned_of():
    class Horn(racer.Racer):
        behavior = dataclasses.replace(racer.Racer.behavior, continuous_actions=3)

        def act(self, actions):
            rewards, crashed = super().act(actions[:, :2])
            is_heard = (self._random.random(AGENTS) < 0.001) & (actions[:, 2] > 0)
            return rewards + 10 * is_heard, crashed

    found = diagnose(Horn, 24_000, lambda _, random, __: random.uniform(-1, 1, (AGENTS, 3)))
    assert (found.findings, found.doubts) == ([], ["continuous action 2 has an effect"])


@pytest.mark.slow
def test_a_game_that_one_action_wins_is_not_warned_of():
    class Drag(racer.Racer):
        def act(self, actions):
            super().act(actions)
            return self.speeds + actions[:, 0], np.zeros(AGENTS, bool)

    assert not diagnose(Drag, 220_000, constant(1, 1)).findings


def test_a_late_reward_withdraws_the_warning(caplog):
    def pays_late(scene, random, step):
        scene.progress_reward = 0.1 * (step > 70_000)
        return at_random(scene, random, step)

    caplog.set_level("INFO")
    assert not diagnose(racer.NoReward, 75_000, pays_late).findings
    assert ["no longer holds" in each.message for each in caplog.records] == [False, True]


def test_agents_are_counted_over_workers_that_report_apart():
    """As under Ray. Each of 8 workers' agents makes 1,000 decisions."""
    spec = vector_spec()
    tracker, diagnostics = Tracker(spec), Diagnostics("Arm", spec)
    for step in range(8000):
        outcomes = track(tracker, [(0, step, 1, None)])
        diagnostics.add(Experience(1, *outcomes, open_episodes=1, agents={step % 8: 1}))
    assert not diagnostics.findings


def test_a_flag_that_stays_off_for_long_is_not_warned_of():
    class WithKey(racer.Racer):
        def observe(self):
            return [*super().observe(), np.zeros((AGENTS, 1))]

    diagnostics = diagnose(WithKey, 60_000)
    assert (diagnostics.findings, diagnostics.doubts) == ([], ["'s2' changes"])


@pytest.mark.slow
def test_a_warning_is_repeated_at_the_end_in_place_of_the_tip_on_speed(cli, tmp_path):
    game = "--env", "standin:racer", "--max-steps", 9000, "--env-args", "--fault", "blind"
    status, output, errors = cli("train", "ppo", *game)
    (warning,) = read_summary(tmp_path / "results" / "ppo")["warnings"]
    assert (status, warning["behavior"], warning["kind"]) == (0, "Racer", "constant_sensor")
    assert output.count(warning["message"]) == errors.count(warning["message"]) == 1
    assert "To go faster" not in errors
    assert warning["message"] in cli("train", "ppo", "--resume", "--max-steps", 12_000)[1]
    repaired = "--resume", "--max-steps", 13_000, "--env-args", "--agents", 16
    assert "warning:" not in cli("train", "ppo", *repaired)[1]


@pytest.mark.slow
def test_inspect_shows_random_play_and_gives_the_same_warnings(cli, monkeypatch, tmp_path):
    monkeypatch.setattr("unity_rl.runner.inspection.MOST_SECONDS", 600)
    game = "standin:racer", "--frames", "my frames", "--env-args", "--fault", "black-camera"
    result = json.loads(cli("inspect", "--json", *game)[1])
    played = result["behaviors"]["Racer"]["random_play"]
    camera, rays, speed = played["sensors"]
    assert [each["kind"] for each in result["warnings"]] == ["blank_camera"]
    assert (camera["max"], camera["unchanged"], rays["unchanged"], speed["min"]) == (0, 1200, 0, 0)
    assert played["rewards"]["min"] < -0.9 and 10 < played["lengths"]["mean"] < 300
    assert Image.open(camera["frame"]).getbbox() is None
    assert camera["frame"] == str(tmp_path / "my frames" / "Racer-sensor-0.png")


def test_inspect_says_what_a_short_look_leaves_open(cli, build):
    output = cli("inspect", build, "--seconds", 0, "--env-args", "--statistics")[1]
    assert "steps of random play" in output and "Statistic '" in output
    output = cli("inspect", "standin:racer", "--seconds", 0, "--env-args", "--fault", "no-reward")[
        1
    ]
    assert "too short to tell whether there is any reward" in output and "warning" not in output


@pytest.mark.slow
def test_a_sparse_game_is_not_warned_of():
    config = {"algorithm": {"name": "ppo", "hidden_sizes": [8], "rollout_size": 10**6}}
    summary = unity_rl.train(config, env="standin:maze", max_steps=140_000, seed=0)
    assert (summary["behaviors"]["Maze"]["mean_return"], summary["warnings"]) == (0, [])


@pytest.mark.extended
@pytest.mark.parametrize("name", STANDINS)
def test_inspect_warns_of_no_standin(name, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.inspection.MOST_SECONDS", 15)
    assert unity_rl.inspect(f"standin:{name}")["warnings"] == []
