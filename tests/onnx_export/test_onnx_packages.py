"""Models for each ML-Agents package and for Gymnasium, fed and read as their users do."""

import dataclasses
import itertools
import json
from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from onnx_contract import EARLY_OPERATORS, OPERATORS, open_session, run_model
from onnx_export.test_onnx import (
    ACTIONS,
    CAMERA,
    GOAL,
    GRID,
    ROWS,
    make_policy,
    masks,
    observations,
)
from shared_files import shared_file
from support import train_pendulum

import unity_rl
from unity_rl.onnx_export.model import build_model
from unity_rl.onnx_export.packages import check_package_version, unknown_package_note, unsupported
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy, set_seed
from unity_rl.pools.gym_spaces import ActionWriter
from unity_rl.types import Sensor, Spec

A, B = Sensor("a", (5,)), Sensor("b", (3,))
SMALL = {"hidden_sizes": [16], "visual_encoder": "fully_connected"}


def as_package_feeds(version, seen, forbidden):
    """Follows TensorGenerator, BufferSensor.Write and Barracuda's storage."""
    major, feed, vectors, images = int(version[0]), {}, [], 0
    for place, values in enumerate(seen):
        values = values.astype(np.float32) / (255 if values.dtype == np.uint8 else 1)
        if values.ndim == 3 and major < 3:
            written, (_, rows, columns) = values.reshape(len(values), -1), values.shape
            values = np.empty_like(values)
            for row, column in np.ndindex(rows, columns):  # rows are channels, which come last
                values[:, row, column] = written[:, column * rows + row]
        if major > 1 or values.ndim == 3:
            feed[f"obs_{place}"] = values
        elif values.ndim == 2:
            vectors.append(values)
        else:
            feed[f"visual_observation_{images}"] = values
            images += 1
    feed |= {"vector_observation": np.hstack(vectors)} if vectors else {}
    return feed | ({"action_masks": 1 - forbidden.astype(np.float32)} if forbidden.size else {})


def default_outputs(values, spec):
    """The continuous and discrete ones that Unity reads."""
    if "action" in values:
        assert values["is_continuous_control"].tolist() == [bool(spec.continuous_actions)]
        assert values["action_output_shape"].tolist() == [values["action"].shape[1]]
        return values["action"], values["action"]
    return values.get("continuous_actions"), values.get("discrete_actions")


def saved(model):
    onnx.save(model, "model.onnx")
    return OnnxModel(Path("model.onnx"))


def inputs(spec, count, random):
    seen = observations(spec, count, random)
    for values, sensor in zip(seen, spec.sensors, strict=True):
        if sensor.role == "entities":
            values[random.random(values.shape[:2]) < 0.5] = 0
    return seen, masks(spec, count, random)


@pytest.mark.slow
@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize(
    ("version", "sensors", "kind"),
    [
        ("1.0.8", (A, GRID, B, CAMERA), "continuous"),
        ("1.0.8", (A, GOAL), "discrete"),
        ("1.7.2-preview", (A, B), "hybrid"),
        *((v, (A, GRID, ROWS, B), "hybrid") for v in ("1.9.1", "2.0.1", "2.3.0-exp.3")),
        *((v, (A, GRID, ROWS, B), "hybrid") for v in ("3.0.0-exp.1", "4.0.1")),
        ("2.0.1", (Sensor("table", (3, 4)), A), "continuous"),
    ],
)
def test_a_model_plays_as_its_policy_when_its_package_feeds_it(version, sensors, kind, is_renamed):
    random, spec = np.random.default_rng(0), Spec(sensors, *ACTIONS[kind], package_version=version)
    policy = make_policy("ppo", spec, random, **SMALL)
    seen, forbidden = inputs(spec, 32, random)
    expected = policy.act(seen, forbidden, explore=False)
    scene = spec
    if is_renamed:  # the player now sends the first sensor last
        scene = dataclasses.replace(spec, sensors=(*sensors[1:], sensors[0]))
        spec, seen = scene.in_order(scene.sensor_order(spec)), (*seen[1:], seen[0])
    model = build_model(policy, spec, deterministic=True)
    allowed = EARLY_OPERATORS if version < "1.7" else OPERATORS
    assert {node.op_type for node in model.graph.node} <= allowed

    values = run_model(open_session(model), as_package_feeds(version, seen, forbidden))
    assert values["version_number"].tolist() == [2 if version < "2" else 3]
    assert ("action" in values) == (version < "2" and kind != "hybrid")
    continuous, discrete = default_outputs(values, spec)
    if spec.continuous_actions:
        np.testing.assert_allclose(continuous, expected.continuous.clip(-1, 1), rtol=0, atol=1e-5)
        assert continuous.std(axis=0).min() > 1e-3
    if spec.discrete_branches and version < "2":  # Unity draws from these log-probabilities
        certain = np.zeros(forbidden.shape)
        np.put_along_axis(certain, expected.discrete + spec.branch_starts, 1, axis=1)
        assert np.array_equal(np.exp(discrete), certain)
    elif spec.discrete_branches:
        assert np.array_equal(discrete, expected.discrete)

    file = saved(model)
    assert (file.fits(scene), file.mismatch(scene), file.actions) == (True, None, "deterministic")
    assert file.sensor_names == tuple(sensor.name for sensor in scene.sensors)
    played = OnnxPolicy(file, scene).act(seen, forbidden, explore=False)
    np.testing.assert_allclose(played.continuous, expected.continuous.clip(-1, 1), atol=1e-5)
    assert np.array_equal(played.discrete, expected.discrete)


@pytest.mark.parametrize("version", ["1.7.0", "3.0.0"])
def test_a_sampled_model_draws_as_its_policy_unless_it_is_told_not_to(version):
    random, spec = np.random.default_rng(0), Spec((A,), *ACTIONS["hybrid"], package_version=version)
    policy = make_policy("sac", spec, random, hidden_sizes=[])
    seen = (observations(spec, 1, random)[0].repeat(10_000, axis=0),)
    forbidden = np.tile(np.arange(5) == 1, (10_000, 1))
    set_seed(0)
    file = saved(build_model(policy, spec))
    assert file.actions == "sampled"
    for asked, explore in (None, True), ("deterministic", False):
        played = OnnxPolicy(file, spec, asked).act(seen, forbidden, explore=False)
        expected = policy.act(seen, forbidden, explore)
        for kind, summary in itertools.product(("continuous", "discrete"), (np.mean, np.std)):
            ours, theirs = (summary(getattr(each, kind), axis=0) for each in (played, expected))
            assert ours == pytest.approx(theirs, abs=0.05 if explore else 1e-3)
    with pytest.raises(unity_rl.InputError, match="--sampled"):
        OnnxPolicy(saved(build_model(policy, spec, deterministic=True)), spec, "sampled")


def test_early_barracuda_miscounts_no_dense_layer_and_broadcasts_no_column():
    """Its importer gives each node the column count of its first input. Only Gemm sets one."""
    spec = Spec((A, GRID, B, GOAL), 2, package_version="1.6.0")
    model = build_model(make_policy("sac", spec, np.random.default_rng(0), **SMALL), spec)
    graph = model.graph
    shapes = {each.name: each.dims for each in graph.initializer}
    counts = {each.name: each.type.tensor_type.shape.dim[1].dim_value for each in graph.input}
    for node in graph.node:
        is_known = node.op_type not in ("Concat", "ReduceMean")
        counts[node.output[0]] = counts.get(node.input[0]) if is_known else None
        if node.op_type == "Gemm":
            counts[node.output[0]], width = shapes[node.input[1]]
            assert node.input[0].startswith("Reshape") or counts[node.input[0]] == width
    shapes = onnx.shape_inference.infer_shapes(model).graph.value_info
    widths = {each.name: each.type.tensor_type.shape.dim[-1].dim_value for each in shapes}
    for node in (each for each in graph.node if each.op_type in ("Sub", "Div")):
        assert len({widths[name] for name in node.input if name in widths}) <= 1


def test_attention_has_nothing_that_barracuda_takes_for_a_change_to_channels_last():
    spec = Spec((GRID, ROWS), 2, package_version="1.9.1")
    graph = build_model(make_policy("sac", spec, np.random.default_rng(0)), spec).graph
    orders = [list(node.attribute[0].ints) for node in graph.node if node.op_type == "Transpose"]
    shapes = [onnx.numpy_helper.to_array(each).tolist() for each in graph.initializer]
    assert [0, 2, 3, 1] not in orders
    assert [-1, 1, 1, ROWS.shape[0]] not in shapes


@pytest.mark.parametrize(
    ("version", "sensor", "kind", "settings", "first_version"),
    [
        ("1.9.1", A, "continuous", {"memory": {"size": 4}}, "2.0"),
        ("1.6.0", A, "hybrid", {}, "1.7"),
        ("1.8.1", ROWS, "discrete", {}, "1.9"),
    ],
)
def test_what_a_package_cannot_run_is_refused(version, sensor, kind, settings, first_version):
    spec = Spec((sensor,), *ACTIONS[kind], package_version=version)
    policy = make_policy("ppo", spec, np.random.default_rng(0), **settings)
    with pytest.raises(unity_rl.InputError, match=f"{version}.*--package-version {first_version}"):
        build_model(policy, spec)
    assert not unsupported(dataclasses.replace(spec, package_version=first_version), bool(settings))


@pytest.mark.parametrize(
    ("written_for", "sensor", "packages", "wrong_for"),
    [
        ("1.0.8", A, "1.0 and later", []),
        ("2.0.1", A, "2.0 and later", ["1.0.8", "1.9.1"]),
        ("1.9.1", ROWS, "1.9 to 2.x", ["1.0.8", "3.0.0"]),
        ("2.0.1", ROWS, "2.0 to 2.x", ["1.0.8", "1.9.1", "3.0.0"]),
        ("", ROWS, "3.0 and later", ["1.0.8", "1.9.1", "2.0.1"]),
    ],
)
def test_a_file_knows_which_packages_read_it(written_for, sensor, packages, wrong_for):
    spec = Spec((sensor,), 1, package_version=written_for)
    file = saved(build_model(make_policy("sac", spec, np.random.default_rng(0), **SMALL), spec))
    assert file.describe()["packages"] == packages
    assert file.metadata.get("package_version", "") == written_for
    assert bool(unknown_package_note(spec, deterministic=False)) == (not written_for)
    for version in ("1.0.8", "1.9.1", "2.0.1", "3.0.0"):
        remark = file.mismatch(dataclasses.replace(spec, package_version=version)) or ""
        assert (f"--package-version {version}" in remark) == (version in wrong_for)


def test_only_a_package_version_is_taken_for_one():
    assert list(map(check_package_version, [" v2.0.1", "3", "2.3.0-EXP.3"])) == [
        *("2.0.1", "3", "2.3.0-exp.3")
    ]
    for text in ("", "21", "2022.3", "0.30.0", "release_21", "2.x"):
        with pytest.raises(unity_rl.InputError, match="Package Manager"):
            check_package_version(text)


def as_older_trainers_export(model):
    """mlagents 0.25 to 0.29 undo Barracuda's order afresh for each reader of the rows."""
    shape = onnx.numpy_helper.from_array(np.array([-1, 20, 23]), "rows_shape")
    model.graph.initializer.append(shape)
    for number, node in enumerate([each for each in model.graph.node if "obs_0" in each.input]):
        turned, rows = f"turned_{number}", f"rows_{number}"
        node.input[:] = [rows if name == "obs_0" else name for name in node.input]
        model.graph.node.insert(0, make_node("Reshape", [turned, shape.name], [rows]))
        model.graph.node.insert(0, make_node("Transpose", ["obs_0"], [turned], perm=[0, 2, 1]))
    return model


@pytest.mark.slow
def test_unitys_sorter_plays_alike_in_both_layouts_and_in_any_order_of_its_rows():
    random, path = np.random.default_rng(0), shared_file("unity/onnx/Sorter.onnx")
    new, old = OnnxModel(path), saved(as_older_trainers_export(onnx.load(path)))
    assert [each.describe()["packages"] for each in (new, old)] == ["3.0 and later", "2.0 to 2.x"]
    spec = Spec((Sensor("", (20, 23)), Sensor("", (10,)), Sensor("", (8,))), 0, (3, 3, 3))
    rows, *others = (np.sin(each) for each in observations(spec, 64, random))
    rows[:, 6:] = 0

    def play(file, rows):
        policy = OnnxPolicy(file, spec, "deterministic")
        return policy.act((rows, *others), np.zeros((64, 9), bool), explore=False).discrete.tolist()

    shuffled = rows[:, random.permutation(20)]
    assert play(new, rows) == play(old, rows) == play(old, shuffled) != play(old, rows[::-1])


@pytest.mark.parametrize(
    ("name", "sizes", "actions"),
    [
        ("3DBallHard", (40, 5), (2, ())),
        ("DungeonEscape", (300, 70, 1), (0, (7,))),
        ("hybrid0vis53vec_3c_2daction_v1_0", (49, 4), (3, (2,))),
    ],
)
def test_old_files_of_mlagents_learn_get_joined_vectors_and_draw_by_default(name, sizes, actions):
    set_seed(0)
    random, file = np.random.default_rng(0), OnnxModel(shared_file(f"unity/onnx/{name}.onnx"))
    spec = Spec(tuple(Sensor("", (size,)) for size in sizes), *actions)
    assert (file.fits(spec), file.format_version, file.actions) == (True, 2, "sampled")
    seen = tuple(np.sin(each).repeat(4000, axis=0) / 10 for each in observations(spec, 1, random))
    forbidden = np.zeros((4000, sum(spec.discrete_branches)), bool)
    values = run_model(open_session(onnx.load(file.path)), as_package_feeds("1", seen, forbidden))
    drawn, best = (
        OnnxPolicy(file, spec, asked).act(seen, forbidden, explore=False)
        for asked in (None, "deterministic")
    )
    if spec.continuous_actions:
        theirs = values["continuous_actions"]
        assert drawn.continuous.std(axis=0) == pytest.approx(theirs.std(axis=0), rel=0.2)
        assert np.ptp(best.continuous, axis=0).max() < 1e-6
        assert abs(best.continuous - np.median(theirs, axis=0)).max() < 0.15 * theirs.std(0).max()
    if spec.discrete_branches:
        chances = np.exp(values["discrete_actions"][0])
        counts = np.bincount(drawn.discrete[:, 0], minlength=len(chances))
        assert counts / 4000 == pytest.approx(chances, abs=0.04)
        assert (best.discrete == chances.argmax()).all()


@pytest.mark.parametrize(
    "space",
    [
        gymnasium.spaces.Box(np.array([-2, 0.1, 10]), np.array([2, 0.3, 500]), dtype=np.float64),
        gymnasium.spaces.Box(np.float32([1, -np.inf, -np.inf]), np.float32([np.inf, 5, np.inf])),
        gymnasium.spaces.MultiDiscrete([3, 4], start=[-1, 5]),
    ],
)
def test_a_gymnasium_model_gives_what_training_handed_the_task(space):
    random, writer = np.random.default_rng(0), ActionWriter(space)
    sizes = writer.continuous_actions, writer.discrete_branches
    spec = Spec((A,), *sizes, action_bounds=writer.bounds)
    policy = make_policy("sac", spec, random, hidden_sizes=[])
    seen, forbidden = inputs(spec, 200, random)
    expected = writer.write(policy.act(seen, forbidden, explore=False))
    model, kind = build_model(policy, spec), "continuous" if sizes[0] else "discrete"
    values = run_model(open_session(model), as_package_feeds("3", seen, forbidden))
    np.testing.assert_allclose(values[f"deterministic_{kind}_actions"], expected, 1e-3, 1e-4)
    assert all(each.astype(space.dtype) in space for each in values[f"{kind}_actions"])
    played = OnnxPolicy(saved(model), spec, "deterministic").act(seen, forbidden, explore=False)
    np.testing.assert_allclose(writer.write(played), expected, 1e-3, 1e-4)


@pytest.mark.slow
def test_a_pendulum_model_stepped_by_hand_scores_what_eval_says(run):
    train_pendulum()
    (path,) = unity_rl.export(run, deterministic=True)["models"].values()
    model = onnx.load(path)
    metadata = {each.key: each.value for each in model.metadata_props}
    assert json.loads(metadata["action_bounds"]) == [[-2, 2]]
    session, env, total = open_session(model), gymnasium.make("Pendulum-v1"), 0.0
    seen, _ = env.reset(seed=int(np.random.SeedSequence(7).generate_state(1)[0]))  # as a pool does
    for _ in range(200):
        action = run_model(session, {"obs_0": seen[None]})["continuous_actions"][0]
        seen, reward, *_ = env.step(action)
        total += reward
    for source in (run, path):
        played = unity_rl.evaluate(source, episodes=1, seed=7, deterministic=True)
        assert played["behaviors"]["Pendulum-v1"]["mean_return"] == pytest.approx(total, abs=0.01)
