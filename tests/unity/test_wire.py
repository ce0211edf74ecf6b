"""The codec against recorded traffic of Unity's own SDK."""

import base64
import json

import numpy as np
import pytest
from mlagents_envs.communicator_objects.unity_message_pb2 import UnityMessageProto
from reference_tracker import ReferenceTracker, as_rows
from shared_files import shared_file

from unity_rl.rollout.tracker import Tracker
from unity_rl.settings.run import EngineSettings
from unity_rl.types import Actions, key_ids
from unity_rl.unity import codec, protocol
from unity_rl.unity.codec import read_spec

RESET = 1


def exchanges(name):
    for line in shared_file(f"wire/{name}.jsonl").read_text().splitlines():
        row = json.loads(line)
        request = codec.Envelope.FromString(base64.b64decode(row["player"]))
        yield request, UnityMessageProto.FromString(base64.b64decode(row["trainer"])), row


def recorded_actions(reply, name, spec, count):
    sent = reply.unity_input.rl_input.agent_actions
    actions = Actions.zeros(count, spec)
    for row, action in enumerate(sent[name].value if name in sent else []):
        actions.continuous[row] = action.continuous_actions
        actions.discrete[row] = action.discrete_actions
    return actions


def assert_same_entries(steps, rows, expected):
    assert key_ids(steps.keys[rows]).tolist() == expected["id"]
    assert steps.rewards[rows].tolist() == expected["reward"]
    assert steps.group_ids[rows].tolist() == expected["group_id"]
    assert steps.group_rewards[rows].tolist() == expected["group_reward"]
    assert [sensor[rows].tolist() for sensor in steps.observations] == expected["obs"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["numpy", "library"])
@pytest.mark.parametrize(("name", "count"), [("both", 598), ("wide", 14), ("group", 148)])
def test_every_exchange_decodes_to_what_the_official_client_read(name, count, path, monkeypatch):
    def refuse(*arguments):
        raise codec.UnusualLayoutError

    if path == "numpy":  # real traffic must never need the slow path
        monkeypatch.setattr(codec, "decode_entries", refuse)
    else:
        monkeypatch.setattr(codec.EntryGatherer, "gather", refuse)
    reader = codec.Codec(worker=3)
    compared = 0
    for request, _, row in exchanges(name):
        decoded = reader.decode(request.unity_output)
        expected = {
            behavior: lists
            for behavior, lists in row.get("decoded", {}).items()
            if lists["decision"]["id"] or lists["terminal"]["id"]
        }
        assert decoded.keys() == expected.keys()
        for behavior, steps in decoded.items():
            decision, terminal = expected[behavior]["decision"], expected[behavior]["terminal"]
            assert_same_entries(steps, ~steps.ended, decision)
            assert_same_entries(steps, steps.ended, terminal)
            assert steps.truncated[steps.ended].tolist() == terminal["interrupted"]
            if decision["forbidden"]:
                assert (steps.forbidden[~steps.ended] == np.hstack(decision["forbidden"])).all()
        compared += "decoded" in row
    assert compared == count


@pytest.mark.parametrize("name", ["both", "wide", "group"])
def test_replies_equal_the_official_clients(name):
    writer = codec.Codec(worker=0)
    compared = 0
    for request, reply, _ in exchanges(name):
        decoded = writer.decode(request.unity_output)
        rl_input = reply.unity_input.rl_input
        if not decoded or reply.header.status != 200 or rl_input.command == RESET:
            continue
        actions = {
            behavior: recorded_actions(reply, behavior, writer.spec(behavior), steps.decision_count)
            for behavior, steps in decoded.items()
            if steps.decision_count
        }
        rl_input.ClearField("side_channel")
        assert UnityMessageProto.FromString(writer.encode(actions)) == reply
        compared += 1
    assert compared > 10


def test_a_buffer_sensor_and_a_goal_are_told_from_plain_sensors():
    reader = codec.Codec(worker=0)
    for request, _, _ in exchanges("group"):
        if reader.decode(request.unity_output):
            break
    sensors = reader.spec("Team?team=0").sensors
    assert [(each.shape, each.role) for each in sensors] == [((3, 2), "entities"), ((6,), "plain")]

    raw = UnityMessageProto.FromString(request.SerializeToString()).unity_output
    entry = raw.rl_output.agentInfos["Team?team=0"].value[0]
    entry.observations[0].dimension_properties[:] = [1, 1]
    entry.observations[1].observation_type = 1
    parameters = raw.rl_initialization_output.brain_parameters[0]
    sensors = read_spec(parameters, entry.SerializeToString(), "4.0.0").sensors
    assert [each.role for each in sensors] == ["plain", "goal"]


def test_the_handshake_matches_the_official_clients():
    (_, first, _), (_, second, _), *_ = exchanges("both")
    ours = UnityMessageProto.FromString(protocol.initialization_reply(seed=7))
    ours.unity_input.rl_initialization_input.package_version = "1.1.0"
    assert ours == first

    engine = protocol.engine_side_channel(EngineSettings(height=96, quality_level=1))
    assert len(engine) == 144
    assert second.unity_input.rl_input.side_channel.startswith(engine)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["both", "group"])
def test_replaying_a_recording_gives_the_reference_transitions(name):
    reader = codec.Codec(worker=0)
    trackers, references, total = {}, {}, 0
    for request, reply, _ in exchanges(name):
        raw = UnityMessageProto.FromString(request.SerializeToString()).unity_output.rl_output
        for behavior, steps in reader.decode(request.unity_output).items():
            spec = reader.spec(behavior)
            tracker = trackers.setdefault(behavior, Tracker(spec))
            reference = references.setdefault(behavior, ReferenceTracker())
            actions = recorded_actions(reply, behavior, spec, steps.decision_count)
            transitions, episodes = tracker.record(steps, tracker.match(steps), actions)

            entries = [
                (
                    agent.id,
                    [value for sensor in agent.observations for value in sensor.float_data.data],
                    float(np.float32(agent.reward) + np.float32(agent.group_reward)),
                    ("truncated" if agent.max_step_reached else "terminal") if agent.done else None,
                )
                for agent in raw.agentInfos[behavior].value
            ]
            chosen = np.hstack([actions.continuous, actions.discrete]).tolist()
            expected, expected_episodes = reference.feed(entries, chosen)
            assert as_rows(transitions) == expected
            returns = [episode.total_reward + episode.total_group_reward for episode in episodes]
            assert returns == pytest.approx([total for total, _ in expected_episodes], abs=1e-5)
            total += len(transitions)
        if reply.unity_input.rl_input.command == RESET:
            for each in (*trackers.values(), *references.values()):
                each.clear()
    assert total > 500
