"""``unity_rl.load``: a run's policy as a function."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from scripted_pool import STILL
from shared_files import ROOT
from support import logged_scalars, train_pendulum

import unity_rl
from unity_rl import InputError
from unity_rl.adapters import UnityVectorEnv
from unity_rl.onnx_export.runtime import OnnxModel, OnnxPolicy
from unity_rl.pools.gym_spaces import ObservationReader
from unity_rl.runner.selection import load_policy, select_checkpoints

VECTOR = spaces.Box(-1, 1, (3,))


def test_a_loaded_policy_acts_as_the_exported_model_in_the_tasks_own_units(run):
    train_pendulum(max_steps=500)
    policy = unity_rl.load(run, deterministic=True)
    seen = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    model = OnnxModel(run / "Pendulum-v1.onnx")
    unit = OnnxPolicy(model, policy.spec, "deterministic").act(
        (seen,), np.zeros((5, 0), bool), False
    )
    assert policy(seen) == pytest.approx(2 * unit.continuous, abs=1e-5)
    assert gymnasium.make("Pendulum-v1").action_space.contains(policy(seen[0]))
    assert policy(seen[0].tolist()) == pytest.approx(policy([seen])[0], abs=1e-6)
    steps, values = policy.curves["Losses/Q1 Loss"]
    assert (
        dict(zip(steps, values, strict=True))
        == logged_scalars(run / "Pendulum-v1")["Losses/Q1 Loss"]
    )
    for wrong in np.zeros(4), np.zeros((2, 2, 3)), {"eyes": seen}, "text":
        with pytest.raises(InputError, match="an array for each sensor"):
            policy(wrong)


@pytest.mark.slow
def test_a_loaded_policy_takes_an_adapters_observations_and_keeps_masks_and_memory():
    config = {"algorithm": STILL | {"memory": {"size": 4}}}
    policy = unity_rl.load(unity_rl.train(config, env="standin:camera", max_steps=16)["run"])
    game = UnityVectorEnv("standin:camera")
    seen, info = game.reset(seed=0)
    game.close()
    only = np.arange(4) != np.arange(16)[:, None] % 4
    assert policy(seen, only).tolist() == [0, 1, 2, 3] * 4
    with pytest.raises(InputError, match="remembers 16 agents"):
        policy(seen[0])
    policy.reset()
    assert info["action_mask"][0, policy(np.moveaxis(seen[0], 0, -1), info["action_mask"][0] == 0)]


def test_a_run_of_mlagents_learn_loads():
    policy = unity_rl.load(ROOT / "tests" / "stored" / "mlagents" / "ppo_ball", checkpoint=25_000)
    assert (policy.step, policy(np.zeros(8)).shape) == (24_937, (2,))


def test_a_checkpoint_with_no_run_around_it_loads_and_exports(caplog):
    Path("alone").mkdir()
    stored = ROOT / "tests" / "stored" / "format_4" / "sac_reacher" / "Reacher"
    path = shutil.copy(stored / "checkpoint-100.pt", "alone")
    assert unity_rl.load(path)(np.zeros(33)).shape == (4,)
    assert OnnxModel(Path(unity_rl.export(path)["models"]["Reacher"])).metadata["step"] == "100"
    assert caplog.text.count("the range of its actions is therefore unknown") == 2


class Drawn(gymnasium.Env):
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, space, kind):
        self.observation_space, self.kind = space, kind

    def reset(self, *, seed=None, options=None):
        seen = self.observation_space.sample()
        return seen.astype(self.kind) if self.kind else seen, {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.fixture
def trained_on(tmp_path):
    """Returns the policy, an observation of the game, and the action that training would take."""

    def train(space, kind=None, frame_stack=1, gym_image_layout="auto"):
        gymnasium.register("Drawn-v0", lambda: Drawn(space, kind))
        reading = {"frame_stack": frame_stack, "gym_image_layout": gym_image_layout}
        config = {"algorithm": STILL, "run_id": "x", "seed": 0, "num_envs": 2} | reading
        unity_rl.train(config, env="gym:Drawn-v0", max_steps=8)
        seen = Drawn(space, kind).step(None)[0]
        (selection,) = select_checkpoints(tmp_path / "results" / "x", None)
        sensors = tuple(
            each[None] for each in ObservationReader(space, *reading.values()).read(seen)
        )
        actions = load_policy(selection.checkpoint).act(sensors, np.zeros((1, 0), bool), False)
        expected = pytest.approx(actions.continuous[0], abs=1e-6)
        return unity_rl.load("results/x", deterministic=True), seen, expected

    yield train
    del gymnasium.registry["Drawn-v0"]


def picture(*shape, high=255):
    return spaces.Box(0, high, shape, np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Box(0, 9, (3,), np.int64), {}),
        (spaces.MultiBinary(4), {}),
        (picture(8, 8, 3), {}),
        (picture(8, 8, 3), {"kind": np.int64}),
        (picture(8, 8, 3), {"kind": np.float32}),
        (picture(6, 7, 2, high=6), {}),
        (picture(6, 7, 2, high=1), {}),
        (picture(4, 4, 4), {"gym_image_layout": "chw"}),
        (spaces.Tuple([picture(8, 8, 3), VECTOR]), {}),
    ],
)
def test_a_gymnasium_observation_gets_the_action_that_training_took(space, options, trained_on):
    policy, seen, expected = trained_on(space, **options)
    assert policy(seen) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(5),
        spaces.MultiDiscrete([2, 3]),
        spaces.Tuple([VECTOR, VECTOR]),
        spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        spaces.Dict(vector=VECTOR, goal=VECTOR),
    ],
)
def test_an_observation_that_training_flattened_is_refused_with_the_fix(space, trained_on):
    policy, seen, expected = trained_on(space)
    with pytest.raises(InputError, match=r"gymnasium\.spaces\.flatten"):
        policy(seen)
    assert policy(spaces.flatten(space, seen)) == expected


@pytest.mark.slow
def test_a_single_frame_is_refused_where_training_stacked_them(trained_on):
    policy, seen, expected = trained_on(VECTOR, frame_stack=2)
    with pytest.raises(InputError, match="frame_stack"):
        policy(seen)
    assert policy(np.concatenate([seen, seen])) == expected


@pytest.mark.slow
def test_an_image_whose_shape_does_not_tell_its_channels_is_refused(trained_on):
    policy, seen, expected = trained_on(picture(4, 4, 4))
    with pytest.raises(InputError, match=r"\[np\.moveaxis\(image, -1, -3\)\]"):
        policy(seen)
    assert policy([np.moveaxis(seen, -1, -3)]) == expected
