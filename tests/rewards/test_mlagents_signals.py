"""Reward signals and cloning with a file of mlagents-learn: by hand, and against that tool."""

import copy
import math
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import peer
import pytest
import torch
from probes import make_algorithm, set_linear, write_recording
from pytest import approx
from support import logged_scalars, track, vector_spec

import unity_rl
from unity_rl.buffers.rollout import RolloutBatch
from unity_rl.rewards import mlagents
from unity_rl.rewards.streams import reward_streams
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Membership, Transitions
from unity_rl.runner.selection import load_latest
from unity_rl.settings.algorithms import PPOSettings
from unity_rl.settings.loading import load_settings
from unity_rl.types import Sensor, Spec

THEIRS = {"formula": "mlagents", "hidden_sizes": [2]}
SCENES = {
    "vectors": (Sensor("a", (3,)), Sensor("b", (2,))),
    "all": (
        Sensor("a", (3,)),
        Sensor("camera", (3, 6, 7)),
        Sensor("goal", (2,), role="goal"),
        Sensor("list", (40, 2), role="entities"),
    ),
    "camera": (Sensor("camera", (3, 20, 20)),),
}
NETWORKS = {
    "vectors": {"hidden_units": 64},
    "all": {"hidden_units": 8, "normalize": True, "vis_encode_type": "match3"},
    "camera": {"hidden_units": 8, "num_layers": 1},
}
SIGNALS = {
    "curiosity": ("curiosity", {"strength": 0.02}),
    "capped curiosity": ("curiosity", {"strength": 5}),
    "rnd": ("rnd", {"strength": 0.1}),
    "gail": ("gail", {"strength": 0.5, "demo_path": "a.demo"}),
    "vail": ("gail", {"demo_path": "a.demo", "use_actions": True, "use_vail": True}),
}
CASES = [(scene, signal) for scene in SCENES for signal in SIGNALS]
RATE = 1e-3


def algorithm_of(behavior):
    return load_settings({"behaviors": {"A": behavior}}).for_behavior("A").algorithm


def steps_of(observations, actions=0.0):
    column = torch.tensor(observations)[:, None]
    nothing = torch.zeros(len(column), 0)
    continuous = torch.full_like(column, actions)
    return RolloutBatch([column], nothing.bool(), continuous, nothing.long(), [column * 0])


@pytest.mark.parametrize(
    ("signals", "streams"),
    [
        ({"extrinsic": {"gamma": 0.9}}, [("extrinsic", 0.9, False, 1)]),
        (
            {"extrinsic": {"gamma": 0.9}, "curiosity": {}},
            [("extrinsic", 0.9, False, 0.5), ("curiosity", 0.99, True, 0.5)],
        ),
        (
            {"gail": {"demo_path": "a.demo", "gamma": 0.8}, "rnd": {"gamma": 0.7}},
            [("extrinsic", 0.99, False, 0), ("rnd", 0.7, True, 0.5), ("gail", 0.8, False, 0.5)],
        ),
    ],
)
def test_each_signal_that_a_file_lists_is_a_stream(signals, streams):
    assert list(reward_streams(algorithm_of({"reward_signals": signals}))) == streams


def test_in_our_format_a_signals_discount_follows_the_algorithms():
    settings = PPOSettings(gamma=0.9, rnd={}, curiosity={"gamma": 0.5})
    gammas = {stream.name: stream.gamma for stream in reward_streams(settings)}
    assert gammas == {"extrinsic": 0.9, "rnd": 0.9, "curiosity": 0.5}


def test_a_shared_signal_is_in_the_scenes_stream():
    settings = PPOSettings(reward_scale=0, rnd={"gamma": "shared"}, curiosity={})
    weights = {stream.name: stream.weight for stream in reward_streams(settings)}
    assert weights == {"extrinsic": 0.5, "curiosity": 0.5}


def test_a_signal_has_its_own_network_settings(caplog):
    network = {"normalize": True, "vis_encode_type": "nature_cnn", "goal_conditioning_type": "none"}
    rnd = algorithm_of({"reward_signals": {"rnd": {"network_settings": network}}}).rnd
    found = rnd.normalize_observations, rnd.visual_encoder, rnd.goal_conditioning
    assert found == (True, "nature", "none")
    assert not caplog.text
    algorithm_of({"reward_signals": {"rnd": {"network_settings": {"memory": {}}}}})
    assert "'memory' has no effect on a reward signal" in caplog.text


def test_a_signal_reads_an_image_that_is_too_small_for_its_encoder(caplog):
    spec = Spec((Sensor("grid", (1, 5, 5)),), 1, ())
    signals = make_algorithm("ppo", spec, rnd=THEIRS).signals
    assert "'rnd', so that signal reads images with fully_connected" in caplog.text
    batch = steps_of([0.0])._replace(observations=[torch.ones(1, 1, 5, 5)])
    assert signals.compute_rewards(batch)["rnd"].shape == (1,)


@pytest.mark.parametrize(("name", "drawn"), [("ppo", 1.5), ("sac", 0.5)])
def test_curiosity_is_capped_and_waits_for_its_first_update(name, drawn):
    signals = make_algorithm(name, vector_spec(), curiosity=THEIRS | {"strength": 0.1}).signals
    curiosity, batch = signals.signals["curiosity"], steps_of([0.0], actions=0.5)
    set_linear(curiosity.prediction, [0.0] * 512, [1.0, 2])  # and φ(0) is 0
    set_linear(curiosity.guesses["continuous"], [0.0] * 256, [0.0])
    assert signals.compute_rewards(batch)["curiosity"] == 0
    assert curiosity.loss(batch)[0].item() == approx(10 * (0.2 * 2.5 + 0.8 * drawn**2))
    assert signals.compute_rewards(batch)["curiosity"] == approx(0.25)
    set_linear(curiosity.prediction, [0.0] * 512, [10.0, 20])
    assert signals.compute_rewards(batch)["curiosity"] == approx(1)


def test_rnd_judges_the_state_before_the_action_by_its_own_normaliser():
    settings = THEIRS | {"hidden_sizes": [1], "strength": 2, "normalize_observations": True}
    algorithm = make_algorithm("ppo", vector_spec(), rnd=settings, normalize_observations=False)
    rnd = algorithm.signals.signals["rnd"]
    set_linear(rnd.target.dense.layers[0], [1.0], [0.0])
    set_linear(rnd.predictor.dense.layers[0], [0.0], [0.0])
    silu = 1 / (1 + math.exp(-1))
    assert algorithm.signals.compute_rewards(steps_of([1.0]))["rnd"] == approx(2 * silu**2)
    algorithm.update_normalizers([np.float32([[-10], [10]] * 500)])
    rewards = algorithm.signals.compute_rewards(steps_of([10.0]))["rnd"]
    assert rewards == approx(2 * silu**2, rel=0.01)


def test_a_warm_start_keeps_the_networks_of_rewards_that_are_not_rescaled():
    def make(sensors=1):
        return make_algorithm("ppo", vector_spec(sensors), rnd=THEIRS)

    source, started, batch = make(), make(), steps_of([1.0, 2])
    started.load_weights(source.state_dict())
    np.testing.assert_equal(*(each.signals.compute_rewards(batch) for each in (source, started)))
    changed = make(sensors=2).signals
    untrained = copy.deepcopy(changed.signals["rnd"].target.dense.state_dict())
    changed.load_weights(source.signals.state_dict())
    torch.testing.assert_close(changed.signals["rnd"].target.dense.state_dict(), untrained)


def test_networks_that_do_not_fit_leave_a_signal_as_it_was(caplog):
    signals = make_algorithm("ppo", vector_spec(), rnd=THEIRS, curiosity={}).signals
    before, layer = signals.compute_rewards(steps_of([1.0]))["rnd"], "_encoder._body_endoder"
    half = {f"{layer}.seq_layers.0.weight": torch.ones(2, 1)}
    signals.load_mlagents({"Module:RND-pred": half})
    assert signals.compute_rewards(steps_of([1.0]))["rnd"] == before
    assert caplog.text.count("starts untrained") == 2


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_signals_reward_is_logged_as_its_sum_over_an_episode(name):
    algorithm, tracker = (
        make_algorithm(name, vector_spec(), rnd={}, logs=True),
        Tracker(vector_spec()),
    )
    algorithm.signals.compute_rewards = lambda batch, counts: {
        "rnd": batch.observations[0][:, 0].numpy()
    }

    def play(*entries):
        algorithm.observe(track(tracker, [(key, x, 0, ending) for key, x, ending in entries])[0])
        return algorithm.metrics().get("Policy/Rnd Reward")

    assert play((0, 1, None), (1, 10, None), (2, 100, None)) is None
    assert play((0, -3, None), (1, 20, None), (2, 200, None)) is None
    assert play((0, 9, "terminal"), (1, 9, "truncated"), (2, 400, None)) == (-2 + 30) / 2
    assert play((2, 9, "terminal")) == 700


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [("poca", {}, 0.5 * (11 + 11 + 100) / 3), ("sac", {"group_credit": True, "rnd": {}}, None)],
)
def test_only_pocas_extrinsic_reward_includes_the_teammates(name, settings, expected):
    """An algorithm that reports none leaves the tag to the loop, which sums whole episodes."""
    algorithm = make_algorithm(name, vector_spec(), logs=True, reward_scale=0.5, **settings)
    tracker = Tracker(vector_spec())
    track(tracker, [(key, 0, 0, None) for key in range(3)])
    steps = track(tracker, [(key, 0, 10**key, "terminal") for key in range(3)])[0]
    groups = Membership(np.array([1, 1, 2]), np.zeros(3, int), np.ones(3, int), steps.rewards)
    algorithm.observe(Transitions(**steps.to_dict() | {"membership": groups}))
    assert algorithm.metrics().get("Policy/Extrinsic Reward") == approx(expected)


def cloning_of(**given):
    behavior = {
        "hyperparameters": {"batch_size": 4, "buffer_size": 100, "learning_rate": 0.01},
        "network_settings": {"hidden_units": 2},
        "behavioral_cloning": {"demo_path": write_recording("a.demo", [22]), **given},
    }
    settings = algorithm_of(behavior).model_dump()
    return make_algorithm(settings.pop("name"), vector_spec(1, 0, (3,)), **settings).cloning


@pytest.mark.parametrize(
    ("given", "updates"),
    [
        ({}, 3 * 5),
        ({"num_epoch": 2, "batch_size": 10}, 2 * 2),
        ({"batch_size": 512}, 3 * 1),
        ({"samples_per_update": 9}, 3 * 2),
        ({"samples_per_update": 3}, 3 * 5),
    ],
)
def test_a_round_of_cloning_has_their_number_of_updates(given, updates):
    assert cloning_of(**given).updates_per_round == updates


@pytest.mark.parametrize(
    ("steps", "shares"), [(0, [1, 1, 1, 1]), (250, [1, 0.6, 0.2, 0]), (50, [1, 0, 0, 0])]
)
def test_a_round_of_cloning_has_the_rate_of_the_round_before(steps, shares):
    cloning = cloning_of(steps=steps, strength=0.5)
    rates = [
        cloning._optimizer.learning_rate if cloning.run(1, step) else 0
        for step in (100, 200, 300, 400)
    ]
    assert rates == approx([0.005 * share for share in shares])


def random_steps(sensors):
    def observe(sensor):
        if sensor.role == "entities":
            return torch.randn(16, *sensor.shape) * (torch.rand(16, sensor.shape[0], 1) < 0.9)
        return (
            torch.rand(16, *sensor.shape) if sensor.is_image else 4 * torch.randn(16, *sensor.shape)
        )

    return {
        "before": list(map(observe, sensors)),
        "after": list(map(observe, sensors)),
        "continuous": 2 * torch.randn(16, 2),
        "discrete": torch.randint(2, (16, 2)),
        "ended": torch.rand(16) < 0.3,
    }


@pytest.fixture(scope="module")
def peer_results(tmp_path_factory):
    torch.manual_seed(0)
    cases = {
        (scene, signal): {
            "sensors": [(each.shape, each.role == "goal") for each in SCENES[scene]],
            "actions": (2, (2, 3)),
            "name": SIGNALS[signal][0],
            "settings": SIGNALS[signal][1] | {"network_settings": NETWORKS[scene]},
            "steps": random_steps(SCENES[scene]),
            "expert": random_steps(SCENES[scene]),
            "rate": RATE,
        }
        for scene, signal in CASES
    }
    files = [tmp_path_factory.mktemp("signals") / name for name in ("cases.pt", "results.pt")]
    torch.save(cases, files[0])
    peer.run_in_peer(peer.ROOT / "tests" / "peer_programs" / "reward_providers.py", *files)
    return {key: cases[key] | each for key, each in torch.load(files[1]).items()}


def signal_for(scene, case):
    algorithm = algorithm_of({"reward_signals": {case["name"]: case["settings"]}})
    spec, settings = Spec(SCENES[scene], *case["actions"]), algorithm.signals[case["name"]]
    return mlagents.make_signal(case["name"], spec, settings, algorithm, expert=[]), algorithm


@pytest.mark.mlagents
@pytest.mark.parametrize(("scene", "kind"), CASES)
def test_rewards_losses_and_gradients_are_those_of_mlagents_learn(peer_results, scene, kind):
    case = peer_results[scene, kind]
    signal, algorithm = signal_for(scene, case)
    signal.load_mlagents(*(case["modules"][key] for key in signal.checkpoint_keys))
    batch, expert = (
        RolloutBatch(
            *(each["before"], torch.zeros(16, 5).bool(), each["continuous"] / 3, each["discrete"]),
            each["after"],
            ended=each["ended"],
        )
        for each in (case["steps"], case["expert"])
    )
    strength = algorithm.signals[case["name"]].strength
    assert reward_streams(algorithm)[1].ignores_endings == case["ignores_endings"]
    before = strength * signal.rewards(batch).detach()
    assert before.tolist() == approx(case["rewards"].tolist(), rel=1e-4)

    with (
        mock.patch("torch.rand_like", lambda like: torch.full_like(like, 0.75)),
        mock.patch("torch.randn_like", lambda like: torch.full_like(like, 0.5)),
    ):
        loss, metrics = signal.loss(batch, expert)
    assert {tag: each.item() for tag, each in metrics.items()} == approx(case["metrics"], rel=1e-4)
    loss.backward()
    torch.optim.SGD(signal.parameters(), RATE).step()
    change = strength * signal.rewards(batch).detach() - before
    theirs = case["rewards_after"] - case["rewards"]
    assert change.tolist() == approx(theirs.tolist(), abs=0.01 * theirs.abs().max().item() + 1e-7)


@pytest.mark.mlagents
@pytest.mark.parametrize("kind", ["curiosity", "rnd", "gail", "vail"])
def test_first_weights_have_the_spread_of_mlagents_learn(peer_results, kind):
    torch.manual_seed(0)
    case = peer_results["vectors", kind]
    ours, theirs = (signal_for("vectors", case)[0] for _ in range(2))
    theirs.load_mlagents(*(case["first"][key] for key in theirs.checkpoint_keys))
    sizes = [
        {key: each.norm().item() for key, each in signal.named_parameters()}
        for signal in (ours, theirs)
    ]
    assert sizes[0] == approx(sizes[1], rel=0.25)


@pytest.mark.mlagents
def test_a_real_run_has_their_tags_and_goes_on_with_its_signals(caplog):
    small = {"network_settings": {"hidden_units": 32}}
    demo = "maze.demo"
    subprocess.run([sys.executable, "-m", "unity_rl.envs.maze", "--record", demo], check=True)
    behavior = {
        "trainer_type": "ppo",
        "hyperparameters": {"batch_size": 64, "buffer_size": 512},
        "reward_signals": {
            "extrinsic": {},
            "curiosity": {"strength": 0.02, "gamma": 0.9, **small},
            "rnd": {"strength": 0.01, **small},
            "gail": {"strength": 0.1, "demo_path": demo, "use_actions": True, **small},
        },
        "behavioral_cloning": {"demo_path": demo, "samples_per_update": 64, "strength": 0.01},
        **{"max_steps": 3000, "summary_freq": 1500, "time_horizon": 32, **small},
    }
    config = peer.write_config({"behaviors": {"Maze": behavior}})
    build = peer.make_build("maze")
    peer.mlagents_learn(config, "--env", build, "--run-id", "theirs", "--seed", 0)
    unity_rl.train(config, env=str(build), run_id="ours", seed=0)
    theirs, ours = (logged_scalars(Path("results", run, "Maze")) for run in ("theirs", "ours"))
    shutil.copytree("results/theirs", "results/resumed")
    unity_rl.train(config, env=str(build), run_id="resumed", resume=True, max_steps=6000)
    resumed = logged_scalars(Path("results/resumed/Maze"))
    saved = torch.load("results/theirs/Maze/checkpoint.pt", weights_only=True)
    unity_rl.train(config, env=str(build), run_id="new", initialize_from="theirs", max_steps=10)
    (started,) = load_latest(Path("results/new")).values()
    head = saved["Optimizer:critic"]["value_heads.value_heads.gail.weight"]
    assert started.algorithm["gail_head"]["0.weight"].equal(head)
    assert started.algorithm["signals"]["curiosity"]["networks"]["has_learned"]
    assert "starts untrained" not in caplog.text
    assert {tag for tag in theirs if tag.startswith(("Policy/", "Losses/"))} <= ours.keys()
    for name in ("Curiosity", "Rnd", "Gail"):
        tag = f"Policy/{name} Reward"
        assert 1 / 2 < ours[tag][3000] / theirs[tag][3000] < 2, tag
        assert 1 / 2 < resumed[tag][6000] / theirs[tag][3000] < 2, tag
