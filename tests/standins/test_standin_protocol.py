"""The player's messages, with a scripted trainer in place of the socket."""

import base64
import json
import logging

import numpy as np
import pytest
from shared_files import shared_file

from unity_rl.envs import messages
from unity_rl.envs.connection import Closed
from unity_rl.envs.messages import ProtocolError
from unity_rl.envs.overhead import Overhead
from unity_rl.envs.player import Player
from unity_rl.envs.reacher import Reacher
from unity_rl.envs.scene import Behavior
from unity_rl.envs.settings import Parameters, read_side_channels

# isort: split
from mlagents_envs.communicator_objects.command_pb2 import QUIT, RESET, STEP
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.side_channel_manager import SideChannelManager

NAME = Reacher.behavior.name


class Echo:
    """Shaped like the recorded Wide scene, which shows its last action in observations 8-11."""

    behavior = Behavior("Wide?team=0", 4, decision_period=5, max_step=50, parameters=())

    def __init__(self, agents, random, parameters):
        self.observations = np.zeros((agents, 33))

    def reset(self, agents):
        self.observations[agents] = 0.0

    def observe(self):
        return [self.observations]

    def act(self, actions):
        self.observations[:, 8:12] = actions

    def simulate(self):
        return np.zeros(len(self.observations))


def reply(command=STEP, actions=None, name=NAME, side_channel=b""):
    message = messages.status_only(messages.OK)
    step_input = message.unity_input.rl_input
    step_input.command, step_input.side_channel = command, side_channel
    for row in actions or ():
        step_input.agent_actions[name].value.add(continuous_actions=row)
    return message


def play(replies, scene=Reacher, agents=2):
    """Return what the player sends. It fails the test by outliving the replies."""
    sent, script = [], iter(replies)

    def exchange(message):
        sent.append(UnityMessageProto.FromString(message.SerializeToString()))
        return next(script)

    with pytest.raises(Closed):
        Player(scene, agents, exchange).run()
    return sent


def play_after_handshake(*replies, scene=Reacher):
    initialization = messages.status_only(messages.OK)
    initialization.unity_input.rl_initialization_input.seed = 3
    sent = play([initialization, reply(RESET), *replies, reply(QUIT)], scene)[2:]
    return [entries(message) for message in sent]


def entries(message):
    (behavior,) = message.unity_output.rl_output.agentInfos.values()
    return behavior.value


def values(entry):
    return np.array(entry.observations[0].float_data.data)


def encode(channel):
    return bytes(SideChannelManager([channel]).generate_side_channel_messages())


def test_traffic_matches_the_real_sdk():
    rows = [json.loads(line) for line in shared_file("wire/wide.jsonl").read_text().splitlines()]
    real, replies = (
        [UnityMessageProto.FromString(base64.b64decode(row[side])) for row in rows]
        for side in ("player", "trainer")
    )
    sent = play(replies, Echo, agents=20)

    for message in real[2:]:
        # Blank what belongs to the recorded scene and not to the SDK.
        for entry in entries(message):
            entry.reward = 0.0
            data = entry.observations[0].float_data.data
            data[:] = [0.0] * 8 + data[8:12] + [0.0] * 21
    assert any(entry.done for message in real[2:] for entry in entries(message))
    assert sent == real


def test_reset_restarts_the_episode_without_terminals():
    push = [[1.0] * 4] * 2
    channel = EnvironmentParametersChannel()
    channel.set_float_parameter("goal_speed", 0.0)
    restart = reply(RESET, push, side_channel=encode(channel))
    first, moved, restarted = play_after_handshake(reply(actions=push), restart)

    assert [(entry.id, entry.done) for entry in restarted] == [(0, False), (1, False)]
    assert np.abs(values(moved[0]) - values(first[0]))[:26].max() > 0.1
    np.testing.assert_allclose(values(restarted[0])[:26], values(first[0])[:26], atol=1e-3)
    assert values(moved[0])[32] != 0.0
    assert values(restarted[0])[32] == 0.0


def test_reset_restarts_the_step_limit():
    sent = play_after_handshake(*[reply()] * 3, reply(RESET), *[reply()] * 11, scene=Echo)
    assert [index for index, message in enumerate(sent) if message[0].done] == [4 + 10]


def test_omitted_actions_mean_zeros():
    push = reply(actions=[[0.5] * 4] * 2, name=Echo.behavior.name)
    _, pushed, idle = play_after_handshake(push, reply(), scene=Echo)
    assert (values(pushed[1])[8], values(idle[1])[8]) == (0.5, 0.0)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (reply(actions=[[0.0] * 4]), "expected 2 actions"),
        (reply(actions=[[0.0] * 3] * 2), "of 4 values"),
        (reply(actions=[[np.nan] * 4] * 2), "not a number"),
        (reply(actions=[[0.0] * 4] * 2, name="Reacher"), "there are only"),
        (messages.status_only(messages.OK), "no rl_input"),
    ],
)
def test_bad_replies_are_errors(bad, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        play_after_handshake(bad)


@pytest.mark.parametrize("choice", [-1, 5])
def test_a_choice_outside_its_branch_is_an_error(choice):
    bad = reply()
    for each in (0, choice):
        actions = bad.unity_input.rl_input.agent_actions[Overhead.behavior.name]
        actions.value.add(discrete_actions=[each])
    with pytest.raises(ProtocolError, match="out of range"):
        play_after_handshake(bad, scene=Overhead)


def test_sampled_parameters():
    channel, parameters = EnvironmentParametersChannel(), Parameters(("flat", "bell", "split"))
    channel.set_uniform_sampler_parameters("flat", 2.0, 4.0, seed=1)
    channel.set_gaussian_sampler_parameters("bell", 5.0, 0.5, seed=2)
    channel.set_multirangeuniform_sampler_parameters("split", [(0.0, 1.0), (7.0, 10.0)], seed=3)
    read_side_channels(encode(channel), parameters)
    flat, bell, split = (parameters.draw(name, 0.0, 2000) for name in ("flat", "bell", "split"))

    assert (flat.min(), flat.max()) == pytest.approx((2.0, 4.0), abs=0.02)
    assert (bell.mean(), bell.std()) == pytest.approx((5.0, 0.5), abs=0.05)
    assert not ((split > 1) & (split < 7)).any()
    assert (split >= 7).mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize(("known", "listed"), [(("goal_size",), "goal_size"), ((), "none")])
def test_an_unknown_parameter_is_logged(known, listed, caplog):
    channel = EnvironmentParametersChannel()
    channel.set_float_parameter("gravity", 1.0)
    with caplog.at_level(logging.WARNING):
        read_side_channels(encode(channel), Parameters(known))
    assert caplog.messages == [f"ignored parameter gravity: this scene reads {listed}"]
