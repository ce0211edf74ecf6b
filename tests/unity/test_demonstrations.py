"""Real .demo recordings, against what the official loader reads in them."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest
from google.protobuf.proto import serialize_length_prefixed
from mlagents_envs.communicator_objects.agent_info_action_pair_pb2 import AgentInfoActionPairProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto
from mlagents_envs.communicator_objects.demonstration_meta_pb2 import DemonstrationMetaProto
from shared_files import SHARED, shared_file

import unity_rl
from unity_rl import InputError
from unity_rl.rollout.demonstrations import Recordings
from unity_rl.settings.algorithms import RecordingSettings
from unity_rl.types import Sensor, Spec
from unity_rl.unity.demonstrations import read_demonstration

NAMES = sorted(path.name for path in SHARED.glob("unity/demos/*.demo"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES or ["none"])
def test_a_recording_gives_the_official_counts_and_sums(name, cli):
    with shared_file("unity/DEMOS.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        (row,) = (each for each in rows if each["file"] == name)
    path = shared_file(f"unity/demos/{name}")
    status, output, errors = cli("inspect", path, "--json")
    if row["official_1_1_0_reads"] == "no":
        assert (status, output) == (2, "")
        assert name in errors
        return
    described = json.loads(output)["behaviors"][row["behavior_name"].partition("?")[0]]
    assert (described["steps"], described["episodes"]) == (
        int(row["steps"]),
        int(row["episodes_done"]),
    )
    assert described["total_reward"] == pytest.approx(float(row["sum_rewards"]), abs=1e-5)
    shapes = [sorted(sensor["shape"]) for sensor in described["sensors"]]
    assert shapes == list(map(sorted, json.loads(row["observation_shapes"])))
    assert described["discrete_branches"] == json.loads(row["discrete_branches"])

    recording = read_demonstration(path)
    floats = (each for each in recording.steps.observations if each.dtype == np.float32)
    for arrays, key in [
        (floats, "sum_float_observations"),
        ((recording.actions.continuous, recording.actions.discrete), "sum_actions"),
    ]:
        total = sum(each.sum(dtype=np.float64) for each in arrays)
        assert total == pytest.approx(float(row[key]), abs=1e-4, rel=1e-7)
    assert recording.steps.truncated.sum() == int(row["max_step_reached"])


def test_the_description_in_words(cli):
    _, output, _ = cli("inspect", shared_file("unity/demos/ExpertBasic.demo"))
    assert "steps: 73\n  episodes: 10\n  total reward: 9.28\n  sensor: [20]" in output


@pytest.mark.slow
def test_a_cut_recording_is_refused_and_a_damaged_one_never_crashes():
    original, path = shared_file("unity/demos/ExpertBasic.demo").read_bytes(), Path("démo 1.DEMO")
    generator, refused = random.Random(0), 0
    for size in [0, 1, 33, *generator.sample(range(len(original)), 50)]:
        path.write_bytes(original[:size])
        with pytest.raises(InputError, match=r"démo 1\.DEMO: it is cut short"):
            unity_rl.inspect(path)
    for _ in range(300):
        content = bytearray(original)
        content[generator.randrange(300)] = generator.randrange(256)
        path.write_bytes(content)
        try:
            json.dumps(unity_rl.inspect(path), allow_nan=False)
        except InputError:
            refused += 1
    assert 20 < refused < 300


def test_a_folder_is_summed_by_behaviour():
    folder = Path("my démos")
    folder.mkdir()
    for name, source in [("a", "ExpertBasic"), ("b", "ExpertBasic"), ("c", "Expert3DBall")]:
        (folder / f"{name}.demo").write_bytes(
            shared_file(f"unity/demos/{source}.demo").read_bytes()
        )
    steps = {name: each["steps"] for name, each in unity_rl.inspect(folder)["behaviors"].items()}
    assert steps == {"BasicLearning": 2 * 73, "3DBallLearning": 549}


def replayed(observations, spec, *settings):
    """What a behaviour is given of a recording that repeats these observations."""
    file = io.BytesIO()
    serialize_length_prefixed(DemonstrationMetaProto(api_version=1, number_steps=2), file)
    file.seek(33)
    parameters = BrainParametersProto(
        brain_name="A?team=0", action_spec={"num_continuous_actions": 1}
    )
    pair = AgentInfoActionPairProto(
        agent_info={"observations": observations}, action_info={"continuous_actions": [0]}
    )
    for message in (parameters, pair, pair):
        serialize_length_prefixed(message, file)
    Path("a.demo").write_bytes(file.getvalue())
    steps = Recordings(*settings).load(RecordingSettings(path="a.demo"), spec)[np.arange(1)]
    return [each[0].tolist() for each in steps.observations]


@pytest.mark.parametrize(
    ("recorded_with", "scene", "setting", "is_right"),
    [
        ("4.0.1", "4.0.1", "auto", True),
        ("3.0.0", "4.0.0", "auto", True),
        ("2.0.1", "4.0.1", "auto", True),
        ("4.0.1", "4.0.0", "chw", True),
        ("3.0.0", "4.0.1", "auto", False),
        ("4.0.1", "3.0.0", "auto", False),
    ],
)
def test_recorded_floats_follow_the_scenes_package(recorded_with, scene, setting, is_right, caplog):
    truth = np.zeros((3, 8, 10))
    truth[0, 2:6, 3:8] = truth[2, :3] = 1
    written = truth if recorded_with == "4.0.1" else truth.transpose(1, 2, 0)
    is_old = recorded_with == "2.0.1"
    image = {
        "shape": [8, 10, 3] if is_old else [3, 8, 10],
        "dimension_properties": [2, 2, 1] if is_old else [1, 2, 2],
        "float_data": {"data": written.ravel().tolist()},
    }
    spec = Spec((Sensor("", (3, 8, 10)),), 1, package_version=scene)
    assert (replayed([image], spec, setting) == [truth.tolist()]) == is_right
    assert ("look scrambled" in caplog.text) != is_right


@pytest.mark.parametrize(
    ("scene", "renamed", "expected", "warns"),
    [
        ("BCZ", {}, [[2], [3], [1]], False),
        ("CXY", {"A": "Y", "B": "X"}, [[3], [2], [1]], False),
        ("XYZ", {}, [[1], [2], [3]], True),
    ],
)
def test_recorded_sensors_are_matched_by_name(scene, renamed, expected, warns, caplog):
    recorded = [
        {"name": name, "shape": [1], "float_data": {"data": [value]}}
        for value, name in enumerate("ABC", 1)
    ]
    spec = Spec(tuple(Sensor(name, (1,)) for name in scene), 1)
    assert replayed(recorded, spec, "auto", renamed) == expected
    assert ("renamed_sensors" in caplog.text) == warns
