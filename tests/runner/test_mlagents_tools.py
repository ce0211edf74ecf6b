"""The files that a run holds for ML-Agents' tools."""

import json
import re
import shutil
import threading
from pathlib import Path

import onnx
import peer
import pytest
import yaml
from scripted_pool import STILL, Behavior
from support import train_pendulum

import unity_rl
from unity_rl.integrations.card import card_metadata
from unity_rl.settings.loading import load_settings
from unity_rl.settings.mlagents.describing import behaviors_section
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked, step_of

RUN = Path("results/x")
STATUS = RUN / "run_logs" / "training_status.json"
THEIR_MODEL = peer.STORED / "nim" / "Nim.onnx"
UNTIL_HALF = {"behavior": "A", "measure": "progress", "threshold": 0.5}
LESSONS = {"size": {"curriculum": [{"value": 1, "completion_criteria": UNTIL_HALF}, {"value": 2}]}}


def train(settings={}, **arguments):  # noqa: B006
    config = {"env": "standin:nim", "algorithm": STILL, "checkpoint_interval": 40, "seed": 0}
    return unity_rl.train(config | settings, **{"run_id": "x", "max_steps": 200} | arguments)


def model_steps(folder):
    return sorted(int(path.stem.rpartition("-")[2]) for path in folder.glob("*.onnx"))


def test_each_kept_checkpoint_has_the_model_that_export_makes_of_it():
    settings = {"checkpoint_interval": 20, "keep_checkpoints": 2, "algorithm.warmup.steps": 20}
    settings |= {"algorithm.hidden_sizes": [4], "algorithm.batch_size": 4, "keep_spread": 1}
    train_pendulum(run_id="x", overrides=settings)
    kept = ranked(RUN / "Pendulum-v1")
    assert model_steps(RUN / "Pendulum-v1") == list(map(step_of, kept)) == [20, 80, 100]
    graphs = [onnx.load(RUN / f"Pendulum-v1/Pendulum-v1-{step}.onnx").graph for step in (80, 100)]
    unity_rl.export(RUN, checkpoint=kept[1], deterministic=False, out="again.onnx")
    assert graphs[0] == onnx.load("again.onnx").graph != graphs[1]


def test_a_model_of_mlagents_learn_outlives_pruning_and_force_and_ours_do_not(scene):
    train({"keep_checkpoints": 1}, max_steps=40)
    for step in (40, 80):
        shutil.copy(THEIR_MODEL, RUN / f"A/A-{step}.onnx")
    train({"keep_checkpoints": 1}, resume=True)
    assert 200 in model_steps(RUN / "A")
    scene["B"] = scene.pop("A")
    train(force=True, max_steps=40)
    assert [path.read_bytes() for path in RUN.glob("A/*")] == [THEIR_MODEL.read_bytes()] * 2
    assert list(json.loads(STATUS.read_text())) == ["B", "metadata"]


def test_the_status_lists_checkpoints_and_lessons_over_a_resume_without_private_paths(
    scene, tmp_path
):
    settings = {"environment_parameters": LESSONS, "keep_checkpoints": 0}
    train(settings, max_steps=80)
    before = json.loads(STATUS.read_text())["A"]["checkpoints"]
    summary = train(settings, resume=True, max_steps=120, results_dir=tmp_path / "results")
    status = json.loads(STATUS.read_text())
    entries, final = status["A"]["checkpoints"], status["A"]["final_checkpoint"]
    assert entries[:2] == before
    assert [each["file_path"] for each in entries] == [
        f"results/x/A/A-{step}.onnx" for step in (40, 80, 120)
    ]
    assert [Path(*each["auxillary_file_paths"]) for each in entries] == ranked(RUN / "A")
    assert entries[-1]["reward"] == summary["behaviors"]["A"]["mean_return"] is not None
    assert final["steps"] == summary["behaviors"]["A"]["shipped"]["step"]
    assert (final["file_path"], status["size"]) == ("results/x/A.onnx", {"lesson_num": 1})


def test_the_configuration_describes_each_behavior_that_has_appeared_and_is_still_ours(scene):
    scene["Late: 007"] = Behavior(arrives=3)
    train({"per_behavior": {"A": {"algorithm": {"gamma": 0.5}}, "Absent": {}}}, max_steps=40)
    del scene["Late: 007"]
    unity_rl.train(RUN / "configuration.yaml", resume=True, overrides={"log_interval": 77})
    behaviors = yaml.safe_load((RUN / "configuration.yaml").read_text())["behaviors"]
    assert list(behaviors) == ["A", "Late: 007"]
    assert (behaviors["A"]["trainer_type"], behaviors["A"]["summary_freq"]) == ("ppo", 77)
    assert behaviors["A"]["reward_signals"]["extrinsic"]["gamma"] == 0.5
    assert not unity_rl.check(RUN / "configuration.yaml")["mlagents_logs"]


@pytest.mark.parametrize("name", ["nim", "poca_gate", "sac_recall"])
def test_a_description_has_the_values_that_mlagents_learn_recorded(name):
    def assert_within(part, whole):
        for key, value in part.items():
            if isinstance(value, dict):
                assert_within(value, whole[key])
            else:
                assert value == whole.get(key), key

    path = peer.STORED / name / "configuration.yaml"
    ((behavior, recorded),) = yaml.safe_load(path.read_text())["behaviors"].items()
    described = behaviors_section(load_settings(path), [behavior])["behaviors"][behavior]
    assert len(described["hyperparameters"]) >= 8
    assert_within(described, recorded)


def test_models_are_built_on_the_savers_thread_and_a_failure_is_one_warning(
    scene, monkeypatch, caplog
):
    from unity_rl.onnx_export.model import build_model

    def fail_in_the_background(*arguments, **options):
        assert threading.current_thread() is threading.main_thread(), "not here"
        return build_model(*arguments, **options)

    monkeypatch.setattr("unity_rl.onnx_export.model.build_model", fail_in_the_background)
    assert train()["status"] == "finished"
    assert caplog.text.count("was not written") == 1
    assert (RUN / "A.onnx").exists()
    assert not model_steps(RUN / "A")


def test_writing_models_leaves_the_random_state_alone(scene):
    states = []
    for interval in (8, 1000):
        train({"checkpoint_interval": interval}, force=True, max_steps=60)
        states.append(load_checkpoint(ranked(RUN / "A")[-1]).random["torch"])
    assert states[0].equal(states[1])


@pytest.mark.mlagents
def test_their_own_code_reads_our_status_and_makes_a_card_of_our_folder():
    until = UNTIL_HALF | {"behavior": "Nim"}
    lessons = {"size": {"curriculum": [{"value": 1, "completion_criteria": until}, {"value": 2}]}}
    summary = train({"self_play": {}, "environment_parameters": lessons, "keep_checkpoints": 2})
    program = peer.ROOT / "tests" / "peer_programs" / "read_run_folder.py"
    read = json.loads(peer.run_in_peer(program, RUN, "Nim", "size").splitlines()[-1])
    assert read["steps"] == list(map(step_of, ranked(RUN / "Nim")))
    assert (read["elo"], read["lesson"]) == (summary["behaviors"]["Nim"]["elo"], 1)
    assert all(Path(each).is_file() for each in read["files"])
    assert "**ppo**" in (RUN / "README.md").read_text()
    assert read["metadata"] == card_metadata(["Nim"])


def test_an_edit_of_the_behaviors_section_gets_one_warning(scene, cli):
    train(max_steps=40)
    path = RUN / "configuration.yaml"
    assert "only describes" not in cli("check", path)[2]
    for command in (
        ("check", path),
        ("train", path, "--resume"),
        ("train", "--run-id=x", "--resume"),
    ):
        path.write_text(re.sub(r" beta: .*", " beta: 0.123", path.read_text()))
        (warning,) = re.findall(".*only describes.*", cli(*command)[2])
        assert re.search(r"A.hyperparameters.beta: 0.123.*algorithm.entropy_weight", warning)


@pytest.mark.slow
def test_a_moved_run_of_mlagents_learn_resumes_with_its_own_configuration():
    shutil.copytree(peer.STORED / "nim", RUN)
    given = {"env": "standin:nim", "max_steps": 12030, "overrides": {"final_evaluation_seconds": 0}}
    summary = unity_rl.train(RUN / "configuration.yaml", resume=True, **given)
    assert (summary["run"], summary["status"]) == (str(RUN.absolute()), "finished")
