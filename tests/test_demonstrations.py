"""Real .demo recordings, against what the official loader reads in them."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from shared_files import SHARED, shared_file

import unity_rl
from unity_rl import InputError
from unity_rl.bridge.demonstrations import read_demonstration

NAMES = sorted(path.name for path in SHARED.glob("unity/demos/*.demo"))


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
