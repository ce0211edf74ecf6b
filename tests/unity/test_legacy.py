"""Builds of API-4 to API-10, and the brain-style interface."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest
from shared_files import ROOT
from support import TINY, free_port

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.adapters import UnityEnvironment
from unity_rl.envs.messages import picture
from unity_rl.envs.wire import Fields, field, floats
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions, key_ids
from unity_rl.unity.legacy import LegacyProtocol, legacy_version
from unity_rl.unity.protocol import PlayerConfig
from unity_rl.unity.side_channels import SideChannelRouter


def brain(version, name, controlled=True):
    """Two values stacked twice, and a branch of 3; from API-5 on, another of 2."""
    common = field(1, 2) + field(2, 2)
    if version == 4:
        return common + field(3, 3) + field(7, 1) + field(8, name) + field(9, 2 * controlled)
    control = (2 if controlled else 1) if version == 5 else int(controlled)
    return common + field(3, bytes([3, 2])) + field(7, name) + field(8, control)


def connected(version, *brains, **settings):
    config = PlayerConfig(EnvSettings(**settings), SideChannelRouter())
    protocol = LegacyProtocol(version, 0, 0, 7, config)
    hello = b"".join(field(5, each) for each in brains) + field(6, field(1, field(1, "size")))
    reply = protocol.handshake(protocol.envelope.FromString(field(2, field(2, hello))).unity_output)
    assert Fields(reply).message(3).message(2).integer(1) == 7
    return protocol


def entry(agent, seen, reward=0.0, done=0, limit=0, more=b""):
    flags = field(7, float(reward)) + field(8, done) + field(9, limit) + field(10, agent)
    return field(1, field(1, floats(np.full(4, seen))) + flags + more)


def tell(protocol, scene_ended=0, **entries):
    lists = (field(2, field(1, name) + field(2, each)) for name, each in entries.items())
    output = field(2, field(1, field(1, scene_ended) + b"".join(lists)))
    return protocol.decode(protocol.envelope.FromString(output).unity_output)


@pytest.mark.parametrize("version", range(4, 11))
def test_only_controlled_brains_are_read_and_every_entry_gets_an_action(version):
    protocol = connected(version, brain(version, "A"), brain(version, "Human", False))
    mask = field(11, bytes([0, 1, 0, 0, 1])) if version > 4 else b""
    decoded = tell(protocol, A=entry(-5, 1, more=mask) + entry(9, 2, done=1), Human=entry(1, 0))
    branches = (3,) if version == 4 else (3, 2)
    assert (list(decoded), protocol.spec("A").discrete_branches) == (["A"], branches)
    assert decoded["A"].decision_count == 2
    assert decoded["A"].forbidden[0].sum() == 2 * (version > 4)

    actions = Actions(np.zeros((2, 0), np.float32), np.array([[2, 1], [1, 0]])[:, : len(branches)])
    (orders,) = Fields(protocol.encode({"A": actions})).message(3).message(1).messages(1)
    assert [
        each.reals(1).tolist() for each in orders.message(2).messages(1)
    ] == actions.discrete.tolist()


def test_a_done_entry_is_an_ending_with_the_previous_observation_and_then_a_decision():
    protocol = connected(4, brain(4, "A"))
    tell(protocol, A=entry(-5, 1) + entry(9, 2) + entry(3, 3))
    steps = tell(
        protocol, A=entry(9, 12, 0.5, 1, 1) + entry(3, 13, 2, 0, 1) + entry(-5, 11, -1, 1)
    )["A"]
    assert key_ids(steps.keys).tolist() == [9, 9, 3, -5, -5]
    assert steps.observations[0][:, 0].tolist() == [2, 12, 13, 1, 11]
    assert steps.rewards.tolist() == [0.5, 0, 2, -1, 0]
    assert steps.ended.tolist() == [True, False, False, True, False]
    assert steps.truncated.tolist() == [True, False, False, False, False]


def test_a_scene_wide_ending_ends_every_episode_and_is_answered_with_a_reset(caplog):
    size = {"sampler_type": "uniform", "sampler_parameters": {"min_value": 2, "max_value": 3}}
    protocol = connected(4, brain(4, "A"), environment_parameters={"size": size, "sise": 1})
    steps = tell(protocol, scene_ended=1, A=entry(1, 1, 4, done=1) + entry(2, 2))["A"]
    assert (steps.ended.tolist(), steps.truncated.tolist()) == ([True, True], [False, True])
    orders = Fields(protocol.encode({})).message(3).message(1)
    (parameter,) = orders.message(2).messages(1)
    assert (orders.integer(4), orders.integer(3), parameter.content(1)) == (1, 1, b"size")
    assert 2 <= parameter.reals(2)[0] <= 3
    assert "has no parameter 'sise'. Its parameters are: size" in caplog.text


def test_grey_jpeg_cameras():
    protocol = connected(4, brain(4, "A") + field(4, field(1, 16) + field(2, 8) + field(3, 1)))
    pixels = np.broadcast_to(np.array([30, 90, 180], np.uint8)[:, None, None], (3, 8, 16))
    image, _ = tell(protocol, A=entry(1, 0, more=field(2, picture(pixels, "JPEG"))))[
        "A"
    ].observations
    np.testing.assert_allclose(image, np.full((1, 1, 8, 16), 100), atol=2)
    with pytest.raises(RunError, match="not a readable JPEG or PNG"):
        tell(protocol, A=entry(1, 0, more=field(2, b"nonsense")))


def test_a_scene_with_no_brain_to_control_is_refused():
    with pytest.raises(InputError, match=r"brains \(Human\).*External"):
        connected(4, brain(4, "Human", False))


@pytest.mark.parametrize("version", ["API-3", "API-11", "API-40"])
def test_other_versions_are_named(version, train_fake):
    assert legacy_version(version) is None
    with pytest.raises(InputError, match=f"protocol '{version}'"):
        train_fake(f"--protocol {version}")


@pytest.mark.extended
@pytest.mark.skipif(not importlib.util.find_spec("unityagents"), reason="needs unityagents 0.4.0")
def test_the_real_client_and_our_adapter_see_the_same_episode():
    def seen_by(client):
        command = [sys.executable, ROOT / "tests" / "legacy_client.py", str(free_port())]
        result = subprocess.run([*command, client], capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    theirs = seen_by("theirs")
    assert theirs == seen_by("ours")
    assert (theirs["brain"], theirs["steps"]) == (["ReacherBrain", 33, 4], 1001)
    assert theirs["max_reached"] == [True] * 3
    assert 0 < min(theirs["scores"]) <= max(theirs["scores"]) <= 40.04


@pytest.mark.slow
def test_a_legacy_build_trains_and_follows_a_curriculum_with_no_flag(observed):
    criteria = {"behavior": "ReacherBrain", "measure": "progress", "threshold": 0.5}
    lessons = [{"value": 0.1, "completion_criteria": criteria}, {"value": 100}]
    overrides = TINY | {"environment_parameters.goal_size.curriculum": lessons}
    summary = unity_rl.train(
        "sac", env="standin:reacher", env_args=["--legacy"], max_steps=400, overrides=overrides
    )
    assert summary["behaviors"]["ReacherBrain"]["updates"] > 0
    assert observed[1].rewards.tolist() == [0] * 20
    np.testing.assert_allclose(observed[-1].rewards, 0.04)


@pytest.mark.slow
def test_discrete_actions_and_cameras_through_the_brain_interface():
    with UnityEnvironment("standin:camera", env_args=["--legacy", "--agents", "1"]) as env:
        (name,) = env.brain_names
        assert env.brains[name].vector_action_space_type == "discrete"
        env.reset(train_mode=False)
        infos = [env.step(1)[name] for _ in range(110)]
    assert any(info.local_done[0] for info in infos)
    assert infos[0].visual_observations[0].shape[::3] == (1, 3)
    assert 0.5 < infos[0].visual_observations[0].max() <= 1


@pytest.mark.slow
def test_the_brain_interface_over_a_present_day_build():
    with UnityEnvironment("standin:3dball") as env:
        first = env.reset()["3DBall"]
        infos = [env.step(np.ones((1, 24)))["3DBall"] for _ in range(40)]
    assert all(info.agents == first.agents for info in infos)
    done = np.array([info.local_done for info in infos])
    assert done.any(axis=0).all()
    np.testing.assert_allclose([info.rewards for info in infos], np.where(done, -1, 0.1))
    assert (np.array([info.vector_observations[:, 3] for info in infos])[done] > 3.5).all()
