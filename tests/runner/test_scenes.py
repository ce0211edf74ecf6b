"""Whole runs of every algorithm, on scenes of every kind."""

import gymnasium
import numpy as np
import pytest
from probes import Probe
from shared_files import shared_file
from support import player_notes, read_summary

import unity_rl
from unity_rl.algorithms.base import Averages
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Collector, Controller
from unity_rl.settings.loading import load_settings
from unity_rl.settings.run import EnvSettings
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.types import Actions

QUICK_PPO = {"algorithm.rollout_size": 256, "algorithm.batch_size": 64}


def score(summary, episodes=50):
    result = unity_rl.evaluate(summary["run"], episodes=episodes, deterministic=True)
    (scores,) = result["behaviors"].values()
    return scores["mean_return"]


def joined(batches, field):
    return np.concatenate([getattr(batch, field) for batch in batches])


@pytest.mark.parametrize(("name", "steps"), [("ppo", 25_000), ("sac", 7000)])
@pytest.mark.extended
def test_general_presets_learn_hybrid_actions_under_masks(name, steps, build):
    # The fake player aborts on a forbidden action, or on a continuous one outside [-1, 1].
    options = ["--agents", "20", "--actions", "1", "--branches", "3", "3", "2", "--masks"]
    summary = unity_rl.train(name, env=build, env_args=options, max_steps=steps, seed=0)
    assert score(summary) > 17  # of 20; random actions get about 9


@pytest.mark.parametrize("name", ["ddpg", "td3", "cacla", "dqn"])
@pytest.mark.extended
def test_general_presets_learn_an_unseen_build(name, build):
    options = "--agents 20" + (" --actions 0 --branches 3 2 --masks" if name == "dqn" else "")
    summary = unity_rl.train(name, env=build, env_args=options.split(), max_steps=5000, seed=0)
    assert score(summary) > 8.5  # of 10


@pytest.mark.parametrize(
    ("name", "options", "able"),
    [
        ("dqn", "", "sac, ppo, poca, ddpg, td3, cacla"),
        ("td3", "--actions 0 --branches 2", "sac, softq, ppo, poca, dqn"),
        ("cacla", "--branches 2", "sac, ppo, poca"),
    ],
)
def test_an_algorithm_that_cannot_serve_a_scene_names_those_that_can(name, options, able, build):
    with pytest.raises(unity_rl.InputError, match=rf"{name} cannot learn.*algorithms: {able}\."):
        unity_rl.train(name, env=build, env_args=options.split())


def test_each_behaviour_has_its_own_algorithm_and_settings(train_fake, run, caplog):
    late = {"max_steps": 400, "algorithm": {"name": "ppo", "rollout_size": 256}}
    own = {"Late": late, "Fake": {"algorithm": {"gamma": 0.5}}, "Absent": {"max_steps": 5000}}
    behaviors = train_fake("--late-behavior 5", {"per_behavior": own})["behaviors"]
    assert (behaviors["Fake"]["steps"], behaviors["Late"]["steps"]) == (200, 400)
    fake, late = (load_checkpoint(next(run.glob(f"{n}/*.pt"))).settings for n in ("Fake", "Late"))
    assert (fake.name, fake.gamma, fake.hidden_sizes) == ("sac", 0.5, (16,))
    assert (late.name, late.gamma, late.hidden_sizes) == ("ppo", 0.99, (16,))
    assert "lists 'Absent', which never appeared" in caplog.text
    again = load_settings(run / "configuration.yaml", {"max_steps": 9000}).per_behavior
    assert (again["Fake"].max_steps, again["Late"].max_steps) == (9000, 9000)
    assert (again["Fake"].algorithm, again["Late"].algorithm) == (fake, late)
    assert unity_rl.evaluate(run, episodes=2)["behaviors"].keys() == {"Fake", "Late"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("ddpg", {}), ("ppo", QUICK_PPO)])
def test_the_noise_free_worker_acts_without_noise_and_is_scored_apart(name, settings, observed):
    actions = [[], []]
    copies = iter(actions)

    def make():
        taken = next(copies)

        def rule(state, action):
            taken.append(action[0])
            return 0, 7.0 if taken is actions[0] else 1.0, True, False

        return Probe(rule)

    gymnasium.register(f"Apart{name}-v0", make)
    overrides = settings | {"noise_free_worker": True}
    summary = unity_rl.train(
        name, env=f"gym:Apart{name}-v0", num_envs=2, max_steps=200, overrides=overrides
    )
    (result,) = summary["behaviors"].values()
    assert (result["noise_free_return"], result["mean_return"]) == (7, 1)
    assert [len(set(each)) > 1 for each in actions] == [False, True]
    assert set(joined(observed, "workers")) == ({1} if name == "ppo" else {0, 1})


@pytest.mark.parametrize("env", ["build", "gym:Pendulum-v1"])
def test_a_cap_on_episode_length_is_a_truncation(env, build, observed):
    environment = {"env": build, "env_args": ["--episode-length", "999"]}
    summary = unity_rl.train(
        "sac",
        max_steps=52,
        overrides={"max_episode_steps": 3},
        **(environment if env == "build" else {"env": env, "num_envs": 4}),
    )
    assert joined(observed, "truncated").tolist() == ([False] * 8 + [True] * 4) * 4
    assert not joined(observed, "terminated").any()
    if env != "build":  # Gymnasium really starts again there, so the cap is part of the task
        (scores,) = unity_rl.evaluate(summary["run"])["behaviors"].values()
        assert scores["mean_length"] == 3


@pytest.mark.parametrize("max_steps", [100, 200])
def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(
    max_steps, train_fake, run, monkeypatch
):
    reports = iter([{}, {"Losses/Q1 Loss": np.inf}, {}])
    monkeypatch.setattr(Averages, "take", lambda self: next(reports))
    with pytest.raises(unity_rl.RunError, match="'Fake' has diverged: 'Losses/Q1 Loss' is inf"):
        train_fake("--reward 1", {"checkpoint_interval": 60}, max_steps=max_steps)
    assert [path.name for path in run.glob("Fake/*.pt")] == ["checkpoint-60_return10.pt"]
    assert read_summary(run)["status"] == "failed"


def test_finite_weights_that_give_no_finite_action_are_not_saved(train_fake, run):
    wild = {"optimizer": "rmsprop", "learning_rate": 1e18, "steps_per_update": 4}
    overrides = {"algorithm": wild, "checkpoint_interval": 40, "keep_checkpoints": 1}
    with pytest.raises(unity_rl.RunError, match="diverged"):
        train_fake(overrides=overrides)
    assert [path.name for path in run.glob("Fake/*.pt")] == ["checkpoint-40.pt"]


@pytest.mark.slow
def test_a_branch_with_nothing_allowed_is_named():
    def make():
        masks = {"action_mask": ([1, 0], [0, 0, 0])}
        return Probe(
            None, action_space=gymnasium.spaces.MultiDiscrete([2, 3]), info=lambda _: masks
        )

    gymnasium.register("Trapped-v0", make)
    with pytest.raises(unity_rl.RunError, match="masked every action of branch 1"):
        unity_rl.train("dqn", env="gym:Trapped-v0")


def test_a_replay_that_cannot_fit_is_refused_at_the_start(train_fake, run):
    with pytest.raises(unity_rl.InputError, match=r"needs [\d,.]+ GB.*algorithm\.replay_size"):
        train_fake(overrides={"algorithm.replay_size": 1e13})
    assert player_notes(run)[1] == []


@pytest.mark.extended
def test_joint_control_of_two_couriers():
    summary = unity_rl.train(
        "dqn", env="gym:unity_rl.envs.couriers:Couriers-v0", max_steps=25_000, seed=0
    )
    assert score(summary) > 20  # about 24 at best
    random = {"algorithm.exploration.evaluation_epsilon": 1}
    scores = unity_rl.evaluate(summary["run"], overrides=random)["behaviors"]
    assert scores["Couriers-v0"]["mean_return"] < 5


@pytest.mark.extended
@pytest.mark.parametrize(("name", "settings"), [("dqn", {}), ("sac", {}), ("ppo", QUICK_PPO)])
def test_the_camera_stand_in_trains_from_pngs_and_gets_no_forbidden_action(name, settings):
    summary = unity_rl.train(name, env="standin:camera", max_steps=1200, overrides=settings)
    assert summary["behaviors"]["Camera"]["updates"] > 10
    assert -1.3 <= score(summary, episodes=16) <= 1


def ball_returns(choose, tmp_path, episodes):
    class Policy:
        memory_size = 0

        def act(self, observations, forbidden, explore):
            return Actions(choose(observations[0]), np.zeros((len(forbidden), 0), np.int64))

    pool = open_pool(EnvSettings(env="standin:3dball", seed=0), tmp_path)
    try:
        collector = Collector(pool, lambda name, spec: Controller(Policy(), explore=False))
        collector.reset()
        finished = []
        while sum(episode.number < episodes for episode in finished) < episodes:
            finished += collector.collect()["3DBall"].episodes
    finally:
        pool.close()
    return [episode.total_reward for episode in finished if episode.number < episodes]


@pytest.mark.slow
def test_unitys_own_policy_keeps_the_ball_up_in_the_stand_in(tmp_path):
    model = shared_file("unity/onnx/3DBall.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(model)

    def unity(observations):
        return session.run(["deterministic_continuous_actions"], {"obs_0": observations})[0]

    returns = ball_returns(unity, tmp_path, episodes=36)
    assert np.mean(returns) >= 90
    assert max(returns) == pytest.approx(100, abs=0.01)


@pytest.mark.slow
def test_the_ball_falls_when_left_alone(tmp_path):
    returns = ball_returns(lambda seen: np.zeros((len(seen), 2), np.float32), tmp_path, 36)
    assert 0 < np.median(returns) < 4
