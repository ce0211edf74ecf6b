"""Exported models against the policy, against Unity's contract, and played back."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnx_contract import check_contract, open_session, run_model
from probes import make_algorithm
from shared_files import shared_file
from support import TINY, TINY_FLAGS, make_steps, read_summary, train_pendulum, vector_spec

import unity_rl
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.onnx_export import model as model_module
from unity_rl.onnx_export.model import build_model
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy
from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.algorithms import SETTINGS_OF
from unity_rl.types import Sensor, Spec

VECTORS = (Sensor("a", (5,)), Sensor("empty", (0,)), Sensor("entities", (3, 4)))
CAMERA, GRID = Sensor("camera", (3, 40, 44), "uint8"), Sensor("grid", (5, 9, 7))
GOAL, PICTURED_GOAL = Sensor("goal", (2,), role="goal"), Sensor("map", (2, 6, 6), role="goal")
ROWS, MORE_ROWS = Sensor("rows", (10, 4), role="entities"), Sensor("more", (3, 2), role="entities")
ACTIONS = {"continuous": (3, ()), "discrete": (0, (4, 2, 3)), "hybrid": (2, (3, 2))}
PAIRS = [
    *((name, kind) for name in ("sac", "ppo") for kind in ACTIONS),
    *((name, "continuous") for name in ("ddpg", "td3", "cacla")),
    *((name, "discrete") for name in ("dqn", "softq")),
]
NETWORKS = [
    (VECTORS, {}),
    (VECTORS[:1], {"normalize_observations": False, "activation": "tanh", "hidden_sizes": []}),
    ((CAMERA,), {"visual_encoder": "nature", "activation": "relu"}),
    ((GRID, VECTORS[0], CAMERA), {"activation": "tanh"}),
    *(((CAMERA,), {"visual_encoder": kind}) for kind in ("resnet", "match3", "fully_connected")),
    ((CAMERA,), {"visual_encoder": "keypoints"}),
    ((GRID, VECTORS[0], CAMERA), {"visual_encoder": "keypoints_and_map"}),
]


def observations(spec, count, random):
    return tuple(
        random.integers(256, size=(count, *sensor.shape)).astype(np.uint8)
        if sensor.dtype == "uint8"
        else (random.standard_t(2, (count, *sensor.shape)) + 3).astype(np.float32)
        for sensor in spec.sensors
    )


def masks(spec, count, random):
    forbidden = random.random((count, sum(spec.discrete_branches))) < 0.5
    for start, size in zip(spec.branch_starts, spec.discrete_branches, strict=True):
        forbidden[np.arange(count), start + random.integers(size, size=count)] = False
    return forbidden


def make_policy(name, spec, random, **settings):
    torch.manual_seed(0)
    policy = ALGORITHMS[name].make_policy(spec, SETTINGS_OF[name](**settings))
    policy.actor.head.reset_parameters()  # some start near zero, where anything would match
    policy.encoder.update_normalizers(observations(spec, 50, random))
    return policy


def unity_feed(spec, seen, forbidden):
    feed = {
        f"obs_{index}": sensor.astype(np.float32) / (255 if sensor.dtype == np.uint8 else 1)
        for index, sensor in enumerate(seen)
    }
    return feed | ({"action_masks": 1 - forbidden.astype(np.float32)} if forbidden.size else {})


@pytest.mark.slow
@pytest.mark.parametrize(("sensors", "settings"), NETWORKS)
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_an_export_keeps_the_contract_and_matches_its_policy(name, kind, sensors, settings):
    random, spec = np.random.default_rng(0), Spec(sensors, *ACTIONS[kind])
    policy = make_policy(name, spec, random, **settings)
    model = build_model(policy, spec)
    shapes = [sensor.shape for sensor in sensors]
    expected = shapes, spec.continuous_actions, list(spec.discrete_branches)
    assert check_contract(model, deterministic=True) == expected

    seen, forbidden = observations(spec, 64, random), masks(spec, 64, random)
    values = run_model(open_session(model), unity_feed(spec, seen, forbidden))
    actions = policy.act(seen, forbidden, explore=False)
    if spec.continuous_actions:
        exported = values["deterministic_continuous_actions"]
        np.testing.assert_allclose(exported, actions.continuous.clip(-1, 1), rtol=0, atol=1e-5)
        assert exported.std(axis=0).min() > 1e-3
    if spec.discrete_branches:
        assert np.array_equal(values["deterministic_discrete_actions"], actions.discrete)
        drawn = values["discrete_actions"] + spec.branch_starts
        assert not np.take_along_axis(forbidden, drawn, axis=1).any()


@pytest.mark.parametrize(
    ("name", "sensors", "settings"),
    [
        ("ppo", VECTORS, {"memory": {"size": 6}}),
        ("sac", (GRID,), {"memory": {"size": 2}}),
        ("ppo", (VECTORS[0], GOAL), {}),
        ("sac", (PICTURED_GOAL, GRID, VECTORS[0], GOAL), {}),
        ("sac", (GOAL,), {"goal_conditioning": "none"}),
        ("ppo", (ROWS,), {"normalize_observations": False}),
        ("sac", (VECTORS[1], ROWS), {}),
        ("sac", (ROWS, GOAL), {"entity_encoder": "flat"}),
        ("poca", (MORE_ROWS, GRID, GOAL, ROWS), {"memory": {"size": 8}, "attention_size": 12}),
    ],
)
def test_memory_goals_and_entities_match_over_several_steps(name, sensors, settings):
    random, spec = np.random.default_rng(0), Spec(sensors, *ACTIONS["hybrid"])
    policy = make_policy(name, spec, random, **settings)
    model = build_model(policy, spec)
    assert check_contract(model, deterministic=True) == ([s.shape for s in sensors], 2, [3, 2])

    session, size = open_session(model), policy.memory_size
    ours, theirs = np.zeros((16, size), np.float32), np.zeros((16, 1, size), np.float32)
    for _ in range(5):
        seen, forbidden = observations(spec, 16, random), masks(spec, 16, random)
        for values, sensor in zip(seen, sensors, strict=True):
            if sensor.role == "entities":
                values[random.random(values.shape[:2]) < np.linspace(0, 1, 16)[:, None]] = 0
        feed = unity_feed(spec, seen, forbidden) | ({"recurrent_in": theirs} if size else {})
        values = run_model(session, feed)
        actions = policy.act(seen + (ours,) * bool(size), forbidden, explore=False)
        exported = values["deterministic_continuous_actions"]
        np.testing.assert_allclose(exported, actions.continuous.clip(-1, 1), rtol=0, atol=1e-5)
        assert exported.std(axis=0).min() > 1e-3
        assert np.array_equal(values["deterministic_discrete_actions"], actions.discrete)
        if size:
            ours, theirs = actions.memory, values["recurrent_out"]
            np.testing.assert_allclose(theirs[:, 0], ours, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_trained_policy_and_its_export_agree_on_no_rows_one_row_and_all(name):
    random, spec = np.random.default_rng(0), Spec((ROWS,), 2)

    def rows(counts):
        filled = np.arange(10)[:, None] < np.array(counts)[:, None, None]
        return (observations(spec, len(counts), random)[0] * filled,)

    torch.manual_seed(0)
    algorithm, tracker = make_algorithm(name, spec), Tracker(spec)
    blank = make_steps([(key, 0, 0, None) for key in range(16)])
    for _ in range(13):
        seen = rows(random.integers(11, size=16))
        steps = dataclasses.replace(blank, observations=seen, rewards=seen[0][:, 0, 0])
        actions = algorithm.policy.act(seen, steps.forbidden, explore=True)
        algorithm.observe(tracker.record(steps, tracker.match(steps), actions)[0])
        algorithm.update()
    assert algorithm.updates > 10

    seen, forbidden = rows([0, 1, 10]), np.zeros((3, 0), bool)
    session = open_session(build_model(algorithm.policy, spec))
    exported = run_model(session, {"obs_0": seen[0]})["deterministic_continuous_actions"]
    expected = algorithm.policy.act(seen, forbidden, explore=False).continuous
    np.testing.assert_allclose(exported, expected.clip(-1, 1), rtol=0, atol=1e-5)
    assert exported.std(axis=0).min() > 1e-3


@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_the_sampled_outputs_follow_the_policys_distribution(name, kind):
    random, spec = np.random.default_rng(0), Spec(VECTORS[:1], *ACTIONS[kind])
    policy = make_policy(name, spec, random, hidden_sizes=[])
    seen = (observations(spec, 1, random)[0].repeat(20_000, axis=0),)
    forbidden = np.tile(np.arange(sum(spec.discrete_branches)) == 1, (20_000, 1))
    values = run_model(open_session(build_model(policy, spec)), unity_feed(spec, seen, forbidden))
    actions = policy.act(seen, forbidden, explore=name in ("sac", "ppo", "softq"))
    drawn = {
        "continuous_actions": actions.continuous.clip(-1, 1),
        "discrete_actions": actions.discrete,
    }
    for output in drawn.keys() & values.keys():
        for summary in (np.mean, np.std):
            assert summary(values[output], 0) == pytest.approx(summary(drawn[output], 0), abs=0.05)


def unity_models():
    with shared_file("unity/ONNX.tsv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [(shared_file("unity/onnx") / row["file"], row) for row in rows]


def test_unitys_version_3_files_keep_the_same_contract():
    current = [(path, row) for path, row in unity_models() if row["version_number"] == "3"]
    assert len(current) >= 12
    for path, row in current:
        _, count, branches = check_contract(onnx.load(path), "deterministic" in row["outputs"])
        assert count == int(row["continuous_action_output_shape"] or 0)
        assert [branches] == json.loads(row["discrete_action_output_shape"] or "[[]]")


def test_the_checker_refuses_what_breaks_the_contract():
    def broken(change):
        spec = vector_spec(2, 1, (2,))
        model = build_model(make_policy("sac", spec, np.random.default_rng(0)), spec)
        change(model)
        return model

    def use_erf(model):
        next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Erf"

    def fix_batch(model):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1

    for change in (use_erf, fix_batch, lambda model: model.graph.output.pop()):
        with pytest.raises(AssertionError):
            check_contract(broken(change), deterministic=True)


def test_every_one_of_unitys_files_plays_and_honours_masks():
    random = np.random.default_rng(0)
    for path, row in unity_models():
        shapes = [shape[1:] for name, shape in json.loads(row["inputs"]).items() if "obs" in name]
        sensors = tuple(Sensor("", tuple(shape)) for shape in shapes)
        sizes = np.ravel(json.loads(row["discrete_action_output_shape"] or "[]")).tolist()
        count = int(row["continuous_action_output_shape"] or 0)
        spec, model = Spec(sensors, count, tuple(filter(None, sizes))), OnnxModel(path)
        assert model.fits(spec), path
        assert not model.fits(Spec(sensors, count + 1, spec.discrete_branches))

        forbidden, memory = masks(spec, 6, random), np.zeros((6, model.memory_size), np.float32)
        seen = tuple(np.sin(sensor) for sensor in observations(spec, 6, random))
        seen += (memory,) * bool(model.memory_size)
        actions = OnnxPolicy(model, spec).act(seen, forbidden, explore=False)
        remembered = memory if actions.memory is None else actions.memory
        assert actions.continuous.shape == (6, count)
        chosen = actions.discrete + np.array(spec.branch_starts, int)
        assert not np.take_along_axis(forbidden, chosen, axis=1).any()
        assert remembered.shape == (6, int(row["memory_size"]))
        assert remembered.any() == bool(model.memory_size)


@pytest.mark.slow
def test_unitys_3dball_model_plays_the_stand_in(cli):
    model = shared_file("unity/onnx/3DBall.onnx")
    status, output, _ = cli("eval", model, "--env", "standin:3dball", "--episodes", 12, "--json")
    assert (status, json.loads(output)["behaviors"]["3DBall"]["mean_return"] >= 90) == (0, True)
    status, _, errors = cli("eval", model, "--env", "standin:reacher")
    assert (status, "8 values" in errors, "33 values" in errors) == (2, True, True)


def test_each_agent_keeps_its_own_memory_until_its_episode_ends(build, monkeypatch):
    calls, run = [], OnnxModel.run

    def recording(self, feed, forbidden, memory, actions):
        calls.append((memory.copy(), (result := run(self, feed, forbidden, memory, actions))[2]))
        return result

    monkeypatch.setattr(OnnxModel, "run", recording)
    options = "--observations 8 --actions 2 --branches 2 3 --masks --episode-length 3"
    model = shared_file("unity/onnx/hybrid0vis8vec_2c_2_3d_v2_0.onnx")
    unity_rl.evaluate(model, env=build, env_args=options.split(), episodes=8)
    for step in range(7):
        expected = calls[step - 1][1] if step % 3 else np.zeros((4, 128))
        assert np.array_equal(calls[step][0], expected)


def test_a_runs_model_scores_what_its_checkpoint_does(train_fake, run, tmp_path):
    options = "--branches 3 2 --masks --camera --sensors A B --package-version 1.9.1"
    summary = train_fake(options, {"engine.graphics": False})
    assert summary["models"] == {"Fake": str(run / "Fake.onnx")}
    assert unity_rl.inspect(run / "Fake.onnx")["model"]["format_version"] == 2
    scores = [
        unity_rl.evaluate(source, checkpoint=choice, deterministic=True)["behaviors"]["Fake"]
        for source, choice in [(run, "latest"), (run / "Fake.onnx", None), (run, "Fake.onnx")]
    ]
    first, *others = (each["mean_return"] for each in scores)
    assert others == pytest.approx([first] * 2, abs=1e-3)


@pytest.mark.slow
def test_export_takes_the_latest_or_a_named_checkpoint(cli, run, tmp_path):
    train_pendulum(overrides=TINY | {"checkpoint_interval": 50}, max_steps=150, progress=False)
    folder, model = run / "Pendulum-v1", run / "Pendulum-v1.onnx"
    shutil.copy(folder / "checkpoint-100.pt", tmp_path / "kept.pt")
    at_the_end, exported = model.read_bytes(), {}
    for choice in ("checkpoint-50.pt", "kept.pt", "latest"):
        assert cli("export", run, "--checkpoint", choice)[:2] == (0, f"{model}\n")
        exported[choice] = model.read_bytes()
    assert exported["latest"] == at_the_end
    assert len(set(exported.values())) == 3


@pytest.mark.slow
def test_a_failed_export_keeps_the_checkpoint_and_can_be_retried(cli, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_module, "build_model", lambda *_, **__: 1 / 0)
        status, _, errors = cli(
            "train", "sac", "--env", "gym:Pendulum-v1", "--max-steps", 500, *TINY_FLAGS
        )
        assert (status, read_summary(run)["models"]) == (1, {})
        assert f'unity-rl export "{run}"' in errors
        status, _, errors = cli("export", run)
        assert (status, "Traceback" in errors, list(run.glob("*.onnx*"))) == (1, False, [])
    assert cli("export", run)[0] == 0
    check_contract(onnx.load(run / "Pendulum-v1.onnx"), deterministic=True)


def test_files_that_are_no_policy_are_refused(cli, run, tmp_path):
    train_pendulum()
    model = onnx.load(run / "Pendulum-v1.onnx")
    (tmp_path / "text.onnx").write_text("some words of mine")
    (tmp_path / "empty.onnx").touch()
    weights = next(each for each in model.graph.initializer if len(each.dims) == 2)
    weights.CopyFrom(
        numpy_helper.from_array(np.full(weights.dims, np.nan, np.float32), weights.name)
    )
    onnx.save(model, tmp_path / "nan.onnx")
    del model.graph.output[0]
    onnx.save(model, tmp_path / "other.onnx")
    for name, expected, message in [
        ("text", 2, "not an ONNX model"),
        ("empty", 2, "not an ONNX model"),
        ("other", 2, "version_number"),
        ("nan", 1, "The policy in nan.onnx gave an action that is not finite"),
    ]:
        status, _, errors = cli("eval", f"{name}.onnx", "--env", "gym:Pendulum-v1")
        assert (status, message in errors) == (expected, True), errors
