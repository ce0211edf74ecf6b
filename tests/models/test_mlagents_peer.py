"""Networks of every kind that mlagents-learn itself built and saved, against ours."""

import json

import numpy as np
import peer
import pytest
import torch
from models.test_mlagents import (
    CAMERA,
    EMPTY,
    GOAL,
    GRID,
    MORE_ROWS,
    PICTURED_GOAL,
    ROWS,
    A,
    B,
    loaded_policy,
    model_shapes,
)
from onnx_export.test_onnx import ACTIONS, masks

from unity_rl.buffers.sequences import pack
from unity_rl.errors import InputError
from unity_rl.models.mlagents_weights import implied_settings, trained_spec
from unity_rl.onnx_export.model import build_model
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy
from unity_rl.types import Spec

pytestmark = pytest.mark.mlagents

ROW_COUNT, LENGTH, RATE = 24, 4, 1e-4
NORMAL, MEMORY = {"normalize": True}, {"memory": {"memory_size": 12, "sequence_length": LENGTH}}
CASES = {
    "vectors": ("ppo", (A, B), "continuous", {}),
    "normalized": ("ppo", (A, EMPTY, B), "hybrid", NORMAL | {"num_layers": 3}),
    "shared": ("ppo", (A,), "discrete", MEMORY),
    "simple": ("sac", (A, CAMERA, B), "continuous", NORMAL),
    "nature": ("ppo", (CAMERA,), "discrete", {"vis_encode_type": "nature_cnn"}),
    "resnet": ("poca", (CAMERA, A), "hybrid", {"vis_encode_type": "resnet"}),
    "match3": ("ppo", (GRID, A, PICTURED_GOAL), "discrete", {"vis_encode_type": "match3"}),
    "flat": ("sac", (GRID,), "discrete", {"vis_encode_type": "fully_connected"}),
    "list": ("ppo", (ROWS,), "continuous", NORMAL),
    "lists": ("poca", (MORE_ROWS, A, ROWS, CAMERA), "hybrid", NORMAL | MEMORY),
    "goal": ("sac", (GOAL, A, ROWS), "hybrid", NORMAL | MEMORY),
    "only_hyper": ("ppo", (A, GOAL), "continuous", {"num_layers": 1}),
    "no_hyper": ("ppo", (A, GOAL), "continuous", {"goal_conditioning_type": "none"}),
}


def make_inputs(spec, random):
    """``odd`` ones are far outside the others' range. ``later`` ones have drifted from it."""
    inputs = {}
    for index, sensor in enumerate(spec.sensors):
        for kind in "usual", "odd", "later":
            values = random.normal(1 if kind == "later" else 0, 1, (ROW_COUNT, *sensor.shape))
            if sensor.is_image:
                values = random.integers(256, size=values.shape) / 255
            elif sensor.role == "entities":  # empty rows, and some on either side of counting as so
                values *= random.choice([0, 0.02, 0.06, 1], (*values.shape[:2], 1))
                values[0] = 0
            elif sensor == A:
                values[:, :2] = (0.001, 2) if kind == "odd" else (0, 1.5)  # they never varied
                values[:, 2] *= 50 if kind == "odd" else 1
            inputs[f"{kind}_{index}"] = values
    return inputs | {
        "allowed": ~masks(spec, ROW_COUNT, random),
        "memory": random.normal(size=(ROW_COUNT, 12)),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("networks"), {}
    for name, (trainer, sensors, kind, network) in CASES.items():
        spec = Spec(sensors, *ACTIONS[kind])
        config = {"trainer_type": trainer, "network_settings": {"hidden_units": 20} | network}
        if name == "shared":
            config["hyperparameters"] = {"shared_critic": True}
            config["reward_signals"] = {"extrinsic": {}, "curiosity": {}}
        cases[name] = {"config": config, "spec": spec.to_dict(), "length": LENGTH, "rate": RATE}
        (folder / name).mkdir()
        inputs = make_inputs(spec, np.random.default_rng(0))
        np.savez(folder / name / "inputs.npz", **{k: v.astype("f") for k, v in inputs.items()})
    (folder / "cases.json").write_text(json.dumps(cases))
    peer.run_in_peer(peer.ROOT / "tests" / "peer_programs" / "networks.py", folder / "cases.json")
    return folder


class Case:
    def __init__(self, folder, name):
        self.name, self.folder = name, folder / name
        self.trainer, sensors, kind, self.network = CASES[name]
        self.spec = Spec(sensors, *ACTIONS[kind])
        self.modules = torch.load(self.folder / "checkpoint.pt", weights_only=True)
        self.policy = loaded_policy(self.modules, self.spec)
        self.inputs = dict(np.load(self.folder / "inputs.npz"))
        self.forbidden = self.inputs["allowed"] == 0

    def seen(self, kind):
        seen = [self.inputs[f"{kind}_{index}"] for index in range(len(self.spec.sensors))]
        pairs = zip(seen, self.spec.sensors, strict=True)
        seen = [(x * 255).round().astype("B") if s.dtype == "uint8" else x for x, s in pairs]
        return (*seen, self.inputs["memory"]) if self.policy.memory_size else tuple(seen)

    def run(self, kind, windows=None):
        """In the units of mlagents-learn."""
        policy, scale = self.policy, 1 if self.trainer == "sac" else 3
        features, states = policy.encode(list(map(torch.tensor, self.seen(kind))), windows)
        means, logs, scores = policy(features)
        outputs = {}
        if states is not None:
            outputs["memory"] = states[LENGTH - 1 :: LENGTH] if windows else states
        if self.spec.continuous_actions:
            outputs |= {"means": scale * means, "deviations": scale * logs.exp().expand_as(means)}
        if self.spec.discrete_branches:
            logs = policy.branches.log_probabilities(scores, torch.tensor(self.forbidden))
            outputs["probabilities"] = logs.exp()
        return outputs

    def check(self, stage, outputs):
        theirs = np.load(self.folder / "outputs.npz")
        assert {f"{stage}/{name}" for name in outputs} == {k for k in theirs if stage in k}
        for name, values in outputs.items():
            expected = theirs[f"{stage}/{name}"]
            np.testing.assert_allclose(values.detach(), expected, 1e-5, 1e-5, err_msg=name)


@pytest.fixture(params=CASES)
def case(request, folder):
    return Case(folder, request.param)


def test_a_loaded_policy_gives_their_outputs(case):
    for kind in "usual", "odd":
        case.check(kind, case.run(kind))
    windows = pack(np.arange(ROW_COUNT) % LENGTH == 0, LENGTH, torch.device("cpu"))
    case.check("sequences", case.run("usual", windows))


def test_the_normalizer_and_a_gradient_step_go_on_as_theirs_do(case):
    for _ in range(8):
        case.policy.encoder.update_normalizers(case.seen("later"))
    outputs = case.run("later")
    case.check("counted", outputs)
    sum(each.square().sum() for each in outputs.values()).backward()
    torch.optim.SGD(case.policy.parameters(), RATE).step()
    case.check("trained", case.run("later"))
    with pytest.raises(AssertionError):  # or the step was too small to show anything
        case.check("counted", case.run("later"))


def test_fresh_weights_are_spread_as_theirs(case):
    fresh = case.modules | {"Policy": torch.load(case.folder / "fresh.pt", weights_only=True)}
    theirs = loaded_policy(fresh, case.spec).state_dict()
    torch.manual_seed(0)
    for key, ours in loaded_policy(fresh, case.spec, load=False).named_parameters():
        if ours.numel():
            sizes = [each.detach().square().mean().sqrt() for each in (ours, theirs[key])]
            assert np.isclose(*sizes, rtol=4 / ours.numel() ** 0.5, atol=1e-6), key


def test_the_settings_and_the_spec_are_read_from_the_tensors(case):
    settings, shapes = implied_settings(case.modules), model_shapes(case.folder / "A-1.onnx")
    assert settings["name"] == case.trainer
    assert settings["hidden_sizes"] == [20] * case.network.get("num_layers", 2)
    assert settings.get("shared_body", False) == (case.name == "shared")
    assert trained_spec(case.modules, case.spec) == case.spec
    assert trained_spec(case.modules, case.spec, shapes) == case.spec
    if case.name == "match3":  # whose two images have as many features as each other
        with pytest.raises(InputError, match="which of its sensors are goals"):
            trained_spec(case.modules, None, shapes)
    else:
        alone = trained_spec(case.modules, None, shapes)
        assert alone.has_shapes_of(case.spec)
        roles = [each.role for each in case.spec.sensors]
        assert [each.role for each in alone.sensors] == roles or case.name == "no_hyper"


def test_our_export_plays_as_theirs(case):
    (case.folder / "ours.onnx").write_bytes(build_model(case.policy, case.spec).SerializeToString())
    ours, theirs = (
        OnnxPolicy(OnnxModel(case.folder / name), case.spec, "deterministic").act(
            case.seen("odd"), case.forbidden, explore=False
        )
        for name in ("ours.onnx", "A-1.onnx")
    )
    # Their SAC leaves the tanh out of its best action, though not out of those that it draws.
    expected = np.tanh(theirs.continuous) if case.trainer == "sac" else theirs.continuous
    np.testing.assert_allclose(ours.continuous, expected, rtol=0, atol=1e-5)
    assert np.array_equal(ours.discrete, theirs.discrete)
    if case.policy.memory_size:
        np.testing.assert_allclose(ours.memory, theirs.memory, rtol=0, atol=1e-5)
