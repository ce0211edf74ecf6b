"""Reading the runs that ``unity-rl runs`` lists."""

import json
from pathlib import Path

import pytest

from unity_rl.settings.loading import load_settings
from unity_rl.settings.yaml_text import to_yaml
from unity_rl.storage.events import RETURN_TAG, EventLog
from unity_rl.storage.folder import CONFIGURATION, SUMMARY, RunFolder
from unity_rl.storage.listing import list_runs


def write_run(name, config, behaviors="A"):
    run = Path(name)
    for behavior in behaviors:
        (run / behavior).mkdir(parents=True)
        EventLog(RunFolder(run), run / behavior, 0).write(10, {RETURN_TAG: 1})
    (run / CONFIGURATION).write_text(to_yaml(load_settings(config).to_dict()))
    return run


@pytest.mark.parametrize("damaged", [3, {"steps": "many"}])
def test_a_run_that_is_said_to_be_left_out_has_no_row(damaged, caplog):
    sound, other = write_run("sound", {}), write_run("other", {}, behaviors="AB")
    (other / SUMMARY).write_text(json.dumps({"behaviors": {"A": {}, "B": damaged}}))
    assert [row["run"] for row in list_runs([sound, other])] == ["sound"]
    assert "other is left out" in caplog.text


def test_a_run_with_any_algorithm_that_mlagents_learn_lacks_is_listed_in_our_names():
    own = {"Absent": {"algorithm": {"name": "dqn"}}}
    (row,) = list_runs([write_run("mixed", {"mlagents_logs": True, "per_behavior": own})])
    assert row["settings"]["algorithm.name"] == "sac"
