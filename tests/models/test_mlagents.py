"""The architecture ``mlagents``, against the runs and models that mlagents-learn wrote."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import onnx
import peer
import pytest
import torch
from onnx_contract import EARLY_OPERATORS, OPERATORS, check_contract
from onnx_export.test_onnx import (
    ACTIONS,
    CAMERA,
    GOAL,
    GRID,
    MORE_ROWS,
    PICTURED_GOAL,
    ROWS,
    make_policy,
)
from onnx_export.test_onnx_packages import inputs
from probes import make_algorithm
from support import make_steps

from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.errors import InputError
from unity_rl.models.mlagents_weights import implied_settings, trained_spec
from unity_rl.models.normalizers import MLAgentsNormalizer
from unity_rl.onnx_export.model import build_model
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy
from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.settings.loading import load_settings
from unity_rl.tape import CALLS_BEFORE_RECORDING, FastStep, tensors_in
from unity_rl.types import Sensor, Spec

A, B, EMPTY = Sensor("a", (5,)), Sensor("b", (3,)), Sensor("empty", (0,))
THEIRS = {"architecture": "mlagents", "hidden_sizes": [12, 8]}
MEMORY = {"memory": {"size": 6}}
RUNS = ["ppo_ball/3DBall", "ppo_recall/Recall", "sac_recall/Recall", "poca_gate/Gate", "nim/Nim"]


def read(run):
    return torch.load(peer.STORED / run / "checkpoint.pt", weights_only=True)


def model_shapes(path):
    given = OnnxModel(path).describe()["inputs"]
    return [shape[1:] for name, shape in given.items() if name.startswith("obs_")]


def loaded_policy(modules, spec, load=True):
    settings = implied_settings(modules, spec)
    name = settings["name"]
    settings |= {} if name == "sac" else {"initial_deviation": 1 / 3}
    policy = ALGORITHMS[name].make_policy(spec, SETTINGS_OF[name](**settings))
    if load:
        policy.load_mlagents(modules["Policy"])
    return policy


def inputs_for(policy, spec, count=16):
    return inputs(spec.with_memory(policy.memory_size), count, np.random.default_rng(0))


def assert_plays_alike(policy, path, spec):
    seen, forbidden = inputs_for(policy, spec)
    ours = policy.act(seen, forbidden, explore=False)
    played = OnnxPolicy(OnnxModel(path), spec, "deterministic").act(seen, forbidden, explore=False)
    np.testing.assert_allclose(ours.continuous.clip(-1, 1), played.continuous, rtol=0, atol=1e-5)
    assert np.array_equal(ours.discrete, played.discrete)
    if policy.memory_size:
        np.testing.assert_allclose(ours.memory, played.memory, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_a_loaded_policy_plays_as_the_model_that_they_wrote(run):
    modules, model = read(run), peer.STORED / f"{run}.onnx"
    spec = trained_spec(modules, shapes=model_shapes(model))
    assert_plays_alike(loaded_policy(modules, spec), model, spec)


def test_an_algorithm_keeps_their_policy_through_a_checkpoint_of_its_own():
    modules = read(RUNS[0])
    spec = trained_spec(modules)
    first, second = (make_algorithm(spec=spec, **implied_settings(modules)) for _ in range(2))
    first.load_mlagents(modules)
    second.load_state_dict(first.state_dict())
    assert_plays_alike(second.policy, peer.STORED / f"{RUNS[0]}.onnx", spec)

    name = "network_body.processors.0.normalizer."
    count, mean = (modules["Policy"][name + key] for key in ("normalization_steps", "running_mean"))
    for _ in range(8):  # the first batches are counted again each time
        second.update_normalizers([np.ones((100, 8), np.float32) * (mean.numpy() + 0.5)])
    expected = mean + 0.5 * 800 / (count + 800)
    torch.testing.assert_close(second.policy.encoder.normalizer.mean, expected)


def test_the_normalizer_clips_only_if_it_is_enabled_and_survives_a_stray_value():
    far, random = [torch.tensor([[1000.0, 0.0]])], np.random.default_rng(0)
    assert MLAgentsNormalizer(2, enabled=False)(far).tolist() == [[1000, 0]]
    normalizer = MLAgentsNormalizer(2, enabled=True)
    batches = random.normal(size=(12, 100, 2)) * [1, 0]
    batches[[1, 9], 0, 0] = 1e30
    outliers = [normalizer.update([batch]) for batch in batches]
    assert outliers[9] == (0, 1e30)
    assert normalizer(far).tolist() == [[5, 0]]
    np.testing.assert_allclose(normalizer.scale, [1, 1201**0.5], rtol=0.1)


@pytest.mark.parametrize(
    ("run", "scene", "has_model", "expected"),
    [
        (0, None, False, [("", 8)]),
        (0, [("new", 3), ("old", 8)], False, [("old", 8)]),
        (0, [("grown", 9)], False, [("grown", 8)]),
        (0, [("left", 8), ("right", 8)], True, [("obs_0", 8)]),
        (1, [("grown", 6)], False, [("grown", 5)]),
        (1, [("old", 5), ("new", 7)], True, [("old", 5)]),
        (1, [("old", 5), ("new", 7)], False, None),  # both may have grown, from 1 and 4
        (1, None, False, None),
    ],
)
def test_the_trained_sensors_are_found_in_a_changed_scene(run, scene, has_model, expected):
    modules = read(RUNS[run])
    scene = scene and Spec(tuple(Sensor(name, (size,)) for name, size in scene), 7, (9,))
    shapes = model_shapes(peer.STORED / f"{RUNS[run]}.onnx") if has_model else [[99]]
    if expected is None:
        with pytest.raises(InputError, match=r"does not record its sensors.*\.onnx"):
            trained_spec(modules, scene, shapes)
        return
    sensors = tuple(Sensor(name, (size,)) for name, size in expected)
    assert trained_spec(modules, scene, shapes) == Spec(sensors, *[(2, ()), (0, (4,))][run])


def test_weights_that_do_not_fit_are_refused():
    modules = read(RUNS[0])
    wider = dataclasses.replace(trained_spec(modules), continuous_actions=3)
    with pytest.raises(InputError, match=r"mu\.weight' has the shape \[2, 32\].*\[3, 32\]"):
        loaded_policy(modules, wider)
    older = {k.replace("_body_endoder", "linear_encoder"): v for k, v in modules["Policy"].items()}
    with pytest.raises(InputError, match="layers that unity-rl does not know"):
        implied_settings({"Policy": older})


def test_what_mlagents_learn_has_no_network_for_is_refused():
    for settings, problem in ({"name": "dqn"}, "for dqn"), ({"hidden_sizes": []}, "one layer"):
        with pytest.raises(InputError, match=problem):
            load_settings({"algorithm": THEIRS | settings}, {})
    with pytest.raises(InputError, match=r"'grid' is 7 wide.*20 or more.*match3"):
        make_policy("ppo", Spec((GRID,), 1), None, **THEIRS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "name", "sensors", "kind", "settings"),
    [
        ("1.0.8", "ppo", (A, GRID, GOAL), "continuous", {"visual_encoder": "match3"}),
        ("1.6.0", "sac", (GOAL, CAMERA, B), "discrete", {"hidden_sizes": [8]}),
        ("1.9.1", "poca", (A, CAMERA, ROWS, GOAL), "hybrid", {"visual_encoder": "nature"}),
        ("2.0.1", "sac", (MORE_ROWS, ROWS), "hybrid", MEMORY),
        ("3.0.0", "ppo", (CAMERA, EMPTY, A), "hybrid", MEMORY | {"visual_encoder": "resnet"}),
        ("4.0.1", "sac", (PICTURED_GOAL, ROWS, A), "hybrid", {"visual_encoder": "fully_connected"}),
    ],
)
def test_each_kind_is_exported_and_taped(version, name, sensors, kind, settings):
    spec = Spec(sensors, *ACTIONS[kind], package_version=version)
    policy = make_policy(name, spec, np.random.default_rng(0), **THEIRS | settings)
    with torch.no_grad():
        for bias in (each for each in policy.parameters() if each.ndim == 1):
            bias.normal_(std=0.2)
    model = build_model(policy, spec)
    allowed = EARLY_OPERATORS - {"MatMul"} if version < "1.7" else OPERATORS
    assert {node.op_type for node in model.graph.node} <= allowed
    if version > "2":
        check_contract(model, deterministic=True)
    onnx.save(model, "model.onnx")

    policy.fast_step = FastStep(True)
    for _ in range(CALLS_BEFORE_RECORDING + 1):
        policy.act(*inputs_for(policy, spec), explore=False)
    assert policy.fast_step._recorded
    assert_plays_alike(policy, Path("model.onnx"), spec)


def test_an_export_draws_actions_a_third_as_large():
    spec = Spec((A,), 2)
    policy = make_policy("ppo", spec, np.random.default_rng(0), **THEIRS, initial_deviation=0.1)
    assert policy.log_deviations.exp().tolist() == pytest.approx([0.3, 0.3])
    onnx.save(build_model(policy, spec), "model.onnx")
    seen, forbidden = (np.full((4000, 5), 3, np.float32),), np.zeros((4000, 0), bool)
    for each in policy, OnnxPolicy(OnnxModel(Path("model.onnx")), spec):
        drawn = each.act(seen, forbidden, explore=True).continuous
        np.testing.assert_allclose(drawn.std(axis=0), 0.1, rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_training_is_the_same_on_tape_and_a_copy_follows_the_weights(name):
    spec, outcomes = Spec((ROWS, GOAL, GRID, A), 1), []
    settings = THEIRS | {"visual_encoder": "fully_connected", "batch_size": 16}
    settings |= (
        {"warmup": {"steps": 0}, "steps_per_update": 10}
        if name == "sac"
        else {"actor_epochs": 2, "critic_epochs": 2}
    )
    blank = make_steps([(key, 0, key, None) for key in range(16)])
    for tape in False, True:
        torch.manual_seed(0)
        algorithm = make_algorithm(name, spec, **settings)
        policy, tracker, random = algorithm.policy, Tracker(spec), np.random.default_rng(0)
        algorithm.fast_step, policy.fast_step = FastStep(tape), FastStep(tape)
        copy = pickle.loads(pickle.dumps(policy.replica()))  # as for Ray and for self-play
        for _ in range(11):
            seen = tuple(random.random((16, *each.shape), "f") for each in spec.sensors)
            steps = dataclasses.replace(blank, observations=seen)
            actions = policy.act(seen, steps.forbidden, explore=True)
            algorithm.observe(tracker.record(steps, tracker.match(steps), actions)[0])
            algorithm.update()
        outcomes.append(tensors_in(algorithm.state_dict()))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert algorithm.fast_step._recorded

    def plays_alike():
        first, second = (each.act(seen, steps.forbidden, False) for each in (policy, copy))
        return np.array_equal(first.continuous, second.continuous)

    assert not plays_alike()
    copy.load_flat_weights(policy.flat_weights())
    assert plays_alike()
