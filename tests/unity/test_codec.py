"""The NumPy shortcuts give exactly what the protobuf library gives."""

import dataclasses

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.unity_rl_input_pb2 import UnityRLInputProto

from unity_rl.errors import InputError, RunError
from unity_rl.types import Actions, Sensor, Spec, agent_keys, key_ids, key_workers
from unity_rl.unity.codec import (
    ActionEncoder,
    Codec,
    EntryGatherer,
    Envelope,
    MalformedEntryError,
    UnusualLayoutError,
    behavior_name,
    decode_entries,
)
from unity_rl.unity.protocol import check_protocol_version

SHAPES = [(0,), (1,), (31,), (32,), (3, 4), (5000,)]
INTEGERS = [0, 1, 61, 106, 127, 128, 16384, 2**31 - 1, -1, -(2**31)]
REALS = [0.0, -0.0, 1.0, -0.01, 1e-42, np.inf]
BRANCHES = [(), (3,), (2, 5), (128,), (200, 2)]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def random_scene(random):
    sensors = tuple(Sensor(f"s{n}", pick(random, SHAPES)) for n in range(random.integers(4)))
    spec = Spec(sensors, int(random.integers(40)), pick(random, BRANCHES))
    grouped = random.random() < 0.5
    entries = []
    for _ in range(random.integers(1, 12)):
        agent = AgentInfoProto(
            id=pick(random, INTEGERS),
            reward=pick(random, REALS),
            done=random.random() < 0.3,
            max_step_reached=random.random() < 0.3,
            group_id=pick(random, INTEGERS) if grouped else 0,
            group_reward=pick(random, REALS) if grouped else 0,
        )
        if random.random() < 0.6:
            agent.action_mask.extend((random.random(sum(spec.discrete_branches)) < 0.5).tolist())
        for sensor in sensors:
            data = {"data": random.normal(size=sensor.size).tolist()}
            agent.observations.add(shape=sensor.shape, name=sensor.name, float_data=data)
        entries.append(agent.SerializeToString())
    return spec, entries


def assert_same_steps(actual, expected):
    for field in dataclasses.fields(actual):
        pair = getattr(actual, field.name), getattr(expected, field.name)
        for first, second in zip(*pair, strict=True) if field.name == "observations" else [pair]:
            np.testing.assert_array_equal(first, second, strict=True)


@pytest.mark.slow
def test_gathering_equals_the_library_on_random_scenes():
    random = np.random.default_rng(0)
    for _ in range(300):
        spec, entries = random_scene(random)
        if spec.sensors:
            gathered = EntryGatherer(spec, entries[0]).gather(entries)
            assert_same_steps(gathered, decode_entries(entries, spec))


@pytest.mark.slow
def test_gathering_changed_bytes_either_declines_or_equals_the_library():
    random = np.random.default_rng(1)
    outcomes = {"declined": 0, "equal": 0}
    for _ in range(300):
        spec, entries = random_scene(random)
        gatherer = EntryGatherer(spec, entries[0])
        for _ in range(8):
            row = random.integers(len(entries))
            changed = bytearray(entries[row])
            place = int(random.integers(-25, 25))
            changed[place : place + random.integers(3)] = random.bytes(random.integers(3))
            trial = [*entries[:row], bytes(changed), *entries[row + 1 :]]
            try:
                gathered = gatherer.gather(trial)
            except UnusualLayoutError:
                outcomes["declined"] += 1
                continue
            try:
                assert_same_steps(gathered, decode_entries(trial, spec))
            except (DecodeError, MalformedEntryError):
                pytest.fail("gathered entries that the library refuses")
            outcomes["equal"] += 1
    assert min(outcomes.values()) > 200


@pytest.mark.slow
def test_encoding_equals_the_library_and_clips():
    random = np.random.default_rng(2)
    for _ in range(100):
        spec, entries = random_scene(random)
        actions = Actions.zeros(len(entries), spec)
        actions.continuous[:] = random.normal(size=actions.continuous.shape)
        for branch, size in enumerate(spec.discrete_branches):
            actions.discrete[:, branch] = random.choice([0, 1, size - 1], len(entries))
        encoded = ActionEncoder(spec).encode(actions)
        sent = UnityRLInputProto.ListAgentActionProto.FromString(encoded).value
        clipped = actions.continuous.clip(-1, 1).tolist()
        assert [action.continuous_actions for action in sent] == clipped
        assert [action.discrete_actions for action in sent] == actions.discrete.tolist()
        both = np.hstack([clipped, actions.discrete]).tolist()
        assert [action.vector_actions_deprecated for action in sent] == both


def output(entries, announce=True):
    message = Envelope().unity_output
    if announce:
        message.rl_initialization_output.brain_parameters.add(
            brain_name="A?team=0", action_spec={"num_continuous_actions": 1}
        )
    message.rl_output.agentInfos["A?team=0"].value.extend(entries)
    return message


def entry(values, **fields):
    observation = {"shape": [len(values)], "float_data": {"data": values}}
    return AgentInfoProto(observations=[observation], **fields).SerializeToString()


def test_fields_in_another_order_or_from_a_newer_sdk_are_still_read():
    unknown_field = b"\xa0\x01\x05"
    late_reward = AgentInfoProto(reward=2.0).SerializeToString()
    entries = [entry([1.0], id=4) + late_reward, entry([3.0], id=5) + unknown_field]
    steps = Codec(0).decode(output(entries))["A?team=0"]
    assert steps.rewards.tolist() == [2.0, 0.0]
    assert steps.observations[0].tolist() == [[1.0], [3.0]]


def test_an_agent_with_another_shape_is_named():
    with pytest.raises(RunError, match=r"agent 7 sent .*2 values, but .*1 value"):
        Codec(0).decode(output([entry([1.0]), entry([1.0, 2.0], id=7)]))


def test_agents_without_brain_parameters_are_refused():
    with pytest.raises(RunError, match="without announcing"):
        Codec(0).decode(output([entry([1.0])], announce=False))


def test_keys_keep_workers_streams_and_ids_apart():
    ids = np.array(INTEGERS)
    keys = [agent_keys(worker, stream, ids) for worker in (0, 1, 4095) for stream in (0, 1, 99)]
    assert len(np.unique(keys)) == 9 * len(ids)
    assert key_ids(keys[-1]).tolist() == INTEGERS
    assert set(key_workers(keys[-1])) == {4095}


def test_the_team_suffix_is_dropped():
    names = ["A?team=0", "A?team=-12", "A", "Why?team=x"]
    assert list(map(behavior_name, names)) == ["A", "A", "A", "Why?team=x"]


@pytest.mark.parametrize("version", ["0.15.0", "2.0.0", "API-11", "10.0.0", ""])
def test_other_protocols_are_refused_by_name(version):
    with pytest.raises(InputError, match=f"protocol '{version}'"):
        check_protocol_version(version, "9.9")


@pytest.mark.parametrize(
    ("announced", "kept"),
    [("2.3.0-exp.3", "2.3.0-exp.3"), ("", ""), ("4.0\x1b\n.1", "4.0.1"), ("9" * 99, "9" * 32)],
)
def test_a_spec_holds_the_announced_package_version(announced, kept):
    hello, first = Envelope().unity_output, Envelope().unity_output
    hello.rl_initialization_output.package_version = announced
    first.rl_initialization_output.brain_parameters.add(brain_name="A")
    first.rl_output.agentInfos["A"].value.append(AgentInfoProto().SerializeToString())
    codec = Codec(0)
    codec.decode(hello)
    codec.decode(first)
    assert codec.spec("A").package_version == kept
