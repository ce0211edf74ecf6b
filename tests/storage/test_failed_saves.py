"""No command, and no fault of the disk or the memory, loses weights."""

import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from scripted_pool import STILL, Behavior, config
from shared_files import ROOT
from support import (
    TINY,
    TINY_FLAGS,
    logged_scalars,
    read_summary,
    start_command,
    train_pendulum,
)

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.runner.final_evaluation import FinalEvaluation
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.storage import saving
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.events import EventLog
from unity_rl.storage.folder import RunFolder
from unity_rl.storage.ranking import ranked, step_of

STORED = ROOT / "tests" / "stored" / "format_4"
FULL = OSError(errno.ENOSPC, "No space left on device")
X = Path("results/x")


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr("unity_rl.runner.trainer._RETRY_PAUSES", (0, 0))


@pytest.fixture
def at_step(monkeypatch):
    """Functions to call, each once, when training has reached their step."""
    calls, learn = {}, BehaviorTrainer.learn

    def learn_and_call(self, experience):
        learn(self, experience)
        for step in [step for step in calls if step <= self.steps]:
            self.saver.wait()
            calls.pop(step)()

    monkeypatch.setattr(BehaviorTrainer, "learn", learn_and_call)
    return calls


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def contents(run):
    files = (path for path in run.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def steps_in(folder):
    return list(map(step_of, ranked(folder)))


@pytest.mark.slow
def test_a_forced_run_leaves_the_earlier_one_whole_until_it_has_saved(run, at_step, monkeypatch):
    monkeypatch.setattr(saving, "PART_BYTES", 20 * 62)
    train_pendulum(max_steps=200)
    before, seen, curves = contents(run), {}, logged_scalars(run / "Pendulum-v1")
    at_step[80] = lambda: seen.update(
        files=contents(run), curves=logged_scalars(run / "Pendulum-v1")
    )
    train_pendulum(force=True, initialize_from="sac", overrides=TINY | {"log_interval": 20})
    assert before.items() <= seen["files"].items()
    assert seen["curves"] == curves

    after = contents(run)
    assert steps_in(run / "Pendulum-v1") == [100]
    assert not [path for path in after if "partial" in path.name or "replaced" in str(path)]
    assert not [
        path for path in before if "replay" not in str(path) and after.get(path) == before[path]
    ]
    assert list(logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"]) == [20, 40, 60, 80, 100]
    unity_rl.train("sac", resume=True, max_steps=120)
    assert logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"][120] == 98 + 18


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt(), RunError("The player crashed.")])
def test_a_forced_run_that_ends_before_any_update_changes_nothing(error, run, at_step, cli):
    train_pendulum()
    before = contents(run)
    at_step[10] = raising(error)
    errors = cli("train", "sac", "--env", "gym:CartPole-v1", "--force", *TINY_FLAGS)[2]
    assert "the earlier one in its folder stays" in errors
    assert contents(run) == before
    assert not (run / "CartPole-v1").exists()


@pytest.mark.slow
def test_a_file_that_cannot_be_removed_stops_force_before_anything_goes(run, monkeypatch):
    train_pendulum(overrides=TINY | {"checkpoint_interval": 40})
    before, replace = contents(run), Path.replace

    def refuse_the_model(path, target):
        if path.suffix == ".onnx":
            raise PermissionError(errno.EACCES, "It is in use", str(path))
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", refuse_the_model)
    with pytest.raises(InputError, match=r"\.onnx: It is in use.*untouched"):
        train_pendulum(force=True)
    assert contents(run) == before


@pytest.mark.slow
def test_force_spares_the_users_copies(run):
    train_pendulum()
    folder = run / "Pendulum-v1"
    (events,) = folder.glob("events.*")
    names = ["checkpoint-best-KEEP.pt", "checkpoint-100 (copy).pt", "replay/rows-keep.npz"]
    mine = [folder / name for name in (*names, f"{events.name}.bak")]
    mine += [run / "run_logs" / "Player-0-crash.log", run / "Pendulum-v1-good.onnx"]
    (run / "curves").mkdir()
    mine.append(run / "curves" / events.name)
    for path in mine:
        shutil.copy(folder / "checkpoint-100.pt", path)
    train_pendulum(force=True, max_steps=60)
    assert all(path.exists() for path in mine)
    assert steps_in(folder) == [60]


@pytest.mark.slow
def test_starting_from_the_run_that_is_replaced_keeps_an_absent_behaviours_weights(scene, caplog):
    scene["B"] = Behavior()
    unity_rl.train(config(max_steps=40))
    weights = ranked(X / "B")[-1].read_bytes()
    del scene["B"]
    unity_rl.train(config(max_steps=20), force=True, initialize_from="x")
    assert [(path.name, path.read_bytes()) for path in X.glob("B/*")] == [("initial.pt", weights)]
    assert not (X / "A" / "initial.pt").exists()
    scene["B"] = Behavior()
    with caplog.at_level("INFO", "unity_rl"):
        unity_rl.train(config(max_steps=20), resume=True)
    assert f"'B' starts from the weights in {X.absolute() / 'B' / 'initial.pt'}" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("other", ["ppo", "other.yaml", None])
def test_resuming_with_another_config_prunes_nothing(other, scene, cli):
    # The best checkpoint is kept too, and a GPU's random numbers make another one the best.
    mine = config(max_steps=200, checkpoint_interval=20, keep_checkpoints=4, device="cpu")
    mine["keep_spread"] = 7
    Path("mine.yaml").write_text(yaml.safe_dump(mine))
    Path("other.yaml").write_text(yaml.safe_dump(config()))
    unity_rl.train("mine.yaml")
    command = "train", *filter(None, [other]), "--run-id", "x", "--resume", "--max-steps"
    assert cli(*command, 220)[0] == 0
    assert steps_in(X / "A") == list(range(20, 221, 20))
    assert cli(*command, 240, "--set", "keep_checkpoints=2", "--set", "keep_spread=0")[0] == 0
    assert steps_in(X / "A") == [220, 240]


@pytest.mark.slow
@pytest.mark.parametrize("behaviors", ["A", "AB"])
def test_a_model_with_no_checkpoint_is_never_replaced_by_resuming(behaviors, scene):
    scene |= dict.fromkeys(behaviors, Behavior())
    unity_rl.train(config(max_steps=40))
    shutil.rmtree(X / behaviors[-1])
    before = contents(X)
    with pytest.raises(InputError, match=rf"{behaviors[-1]}\.onnx, and no checkpoint"):
        unity_rl.train(config(max_steps=80), resume=True)
    assert contents(X) == before


def test_a_model_that_is_ahead_of_every_checkpoint_is_kept(scene):
    unity_rl.train(config(max_steps=40, checkpoint_interval=20))
    model = (X / "A.onnx").read_bytes()
    ranked(X / "A")[-1].unlink()
    unity_rl.export(X)
    assert (X / "A-40.onnx").read_bytes() == model != (X / "A.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("error", [ImportError("no onnx"), InputError("Upgrade the package.")])
def test_a_failed_export_fails_the_run_and_leaves_no_stale_model(error, run, cli, monkeypatch):
    train_pendulum()
    earlier = (run / "Pendulum-v1.onnx").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("unity_rl.onnx_export.model.build_model", raising(error))
        status, output, errors = cli("train", "sac", "--resume", "--max-steps", 120)
    assert (status, read_summary(run)["status"], "Finished" in output) == (1, "failed", False)
    assert str(error) in errors
    assert {path.name: path.read_bytes() for path in run.glob("*.onnx")} == {
        "Pendulum-v1-100.onnx": earlier
    }
    assert (
        unity_rl.inspect(unity_rl.export(run)["models"]["Pendulum-v1"])["model"]["metadata"]["step"]
        == "120"
    )


@pytest.mark.slow
@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_a_clear_error_after_a_save(allocate, run, at_step):
    at_step[70] = lambda: allocate(2**60)
    with pytest.raises(RunError, match=r"ran out of memory.*resume=True"):
        train_pendulum()
    assert steps_in(run / "Pendulum-v1") == [70]


@pytest.mark.slow
@pytest.mark.parametrize("failing", [{1, 2}, {5, 6}], ids=["midway", "at the end"])
def test_a_failed_write_does_not_end_the_run_or_cost_replay(failing, run, monkeypatch, caplog):
    calls, write = [], RunFolder.write_checkpoint

    def sometimes_full(folder, path, data):
        calls.append(path)
        if len(calls) - 1 in failing:
            raise FULL
        write(folder, path, data)

    monkeypatch.setattr(RunFolder, "write_checkpoint", sometimes_full)
    overrides = TINY | {"checkpoint_interval": 20}
    assert train_pendulum(overrides=overrides, max_steps=120)["status"] == "finished"
    assert caplog.text.count("will be tried again") == 1
    unity_rl.train("sac", resume=True, max_steps=140)
    assert logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"][140] == 118 + 18


@pytest.mark.slow
def test_weights_that_the_run_folder_cannot_take_are_written_elsewhere(run, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space") as failure:
        patch.setattr(RunFolder, "write_checkpoint", raising(FULL))
        patch.setenv("UNITY_RL_PRIVATE_DIR", "private")
        train_pendulum()
    (rescued,) = Path("private").rglob("*.pt")
    assert str(rescued) in str(failure.value)
    shutil.move(rescued, run / "Pendulum-v1")
    assert unity_rl.train("sac", resume=True)["behaviors"]["Pendulum-v1"]["updates"] > 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there the lock keeps the folder in place")
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda run: run.rename("moved")])
def test_a_folder_that_goes_in_mid_run_is_made_again_at_once(remove, run, at_step, monkeypatch):
    monkeypatch.setattr(saving, "RETRY_SECONDS", 0)
    seen = []
    at_step |= {60: lambda: remove(run), 70: lambda: seen.extend(steps_in(run / "Pendulum-v1"))}
    summary = train_pendulum(overrides=TINY | {"checkpoint_interval": 50, "log_interval": 40})
    assert (summary["status"], read_summary(run)["status"], seen) == ("finished", "finished", [60])
    unity_rl.train("sac", resume=True, max_steps=120)
    sizes = logged_scalars(run / "Pendulum-v1")["Policy/Replay Size"]
    assert (sizes[80], sizes[120]) == (78, 98 + 18)


@pytest.mark.slow
def test_a_run_never_writes_into_another_that_took_its_place(run, at_step):
    train_pendulum(run_id="other")
    taken = {}

    def swap():
        run.rename("moved")
        taken.update(contents(run.with_name("other").rename(run)))

    at_step[60] = swap
    with pytest.raises(RunError, match=r"Another run has taken.*was written to"):
        train_pendulum(max_steps=120, overrides=TINY | {"log_interval": 10})
    assert contents(run) == taken


def test_tensorboard_catches_up_after_a_full_disk(tmp_path, monkeypatch, caplog):
    log = EventLog(RunFolder(tmp_path), tmp_path, 0)
    log.write(1, {"A": 1})
    (path,) = tmp_path.iterdir()
    with path.open("ab") as file:
        file.write(b"half a record")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", raising(FULL))
        log.write(2, {"A": 2})
        log.write(3, {"A": 3})
    log.write(4, {"A": 4})
    assert logged_scalars(tmp_path) == {"A": {1: 1, 2: 2, 3: 3, 4: 4}}
    assert len(caplog.records) == 1


@pytest.mark.slow
@pytest.mark.parametrize("part", [".", "run_logs", "Pendulum-v1", "Pendulum-v1/replay"])
def test_a_read_only_folder_is_found_before_training(part, run, monkeypatch, observed):
    train_pendulum()
    observed.clear()
    touch = Path.touch

    def refusing(path, *arguments, **options):
        if path.parent == run / part:
            raise PermissionError(errno.EACCES, "Permission denied")
        touch(path, *arguments, **options)

    monkeypatch.setattr(Path, "touch", refusing)
    with pytest.raises(InputError, match=r"Permission denied\. Make that folder writable"):
        unity_rl.train("sac", resume=True, max_steps=200)
    assert not observed


@pytest.mark.parametrize(
    ("name", "blamed"),
    [("run_logs/Player-0.log", "logs"), ("A/replay/rows-0-9.npz", "replay"), ("x", "what else")],
)
def test_advice_on_a_full_disk_names_what_fills_it(name, blamed, tmp_path):
    for each, size in {"A/replay/rows-9-10.npz": 9, name: 2**31}.items():
        (tmp_path / each).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / each).touch()
        os.truncate(tmp_path / each, size)  # sparse
    advice = RunFolder(tmp_path).explain(FULL).partition("No space")[2]
    assert [word for word in ("logs", "replay", "what else") if word in advice] == [blamed]


@pytest.mark.slow
def test_a_behaviour_that_finishes_or_falls_silent_is_saved_while_others_go_on(scene, at_step):
    scene |= {"Done": Behavior(), "Gone": Behavior()}
    seen, trainers = {}, {"Done": {"max_steps": 20}}
    at_step[40] = lambda: scene.pop("Gone")
    at_step[120] = lambda: seen.update({name: steps_in(X / name)[-1] for name in ("Done", "Gone")})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unity_rl.runner.episodes.ABSENT_EXCHANGES", 2)
        clock = iter(range(10**9))
        patch.setattr("unity_rl.runner.trainer.time.monotonic", lambda: next(clock))
        unity_rl.train(config(max_steps=200, checkpoint_seconds=100, per_behavior=trainers))
    assert seen == {"Done": 20, "Gone": 40}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["configuration.yaml", "run_logs/given_config.json"])
@pytest.mark.parametrize("size", [None, 0, 200, -25])
def test_lost_settings_come_back_from_a_checkpoint(name, size, scene):
    mine = config(max_steps=20, log_interval=7, algorithm=STILL | {"gamma": 0.5})
    mine["per_behavior"] = {"A": {"keep_checkpoints": 12345}}
    unity_rl.train(mine, overrides={"algorithm.gamma": 0.25})
    expected = unity_rl.check(X / "configuration.yaml") | {"max_steps": 40}
    (X / name).unlink() if size is None else os.truncate(X / name, size % (X / name).stat().st_size)
    assert unity_rl.export(X)["models"]
    assert unity_rl.evaluate(X / "A.onnx", episodes=1)["complete"]
    if size == 200 and name == "configuration.yaml":
        unity_rl.train(X / name, resume=True, max_steps=40, results_dir="results")
    else:
        unity_rl.train(mine | {"max_steps": 40}, resume=True)
    assert unity_rl.check(X / "configuration.yaml") == expected


@pytest.mark.slow
def test_a_released_run_resumes_and_exports_with_only_its_checkpoints(caplog):
    shutil.copytree(STORED / "ddpg" / "Pendulum-v1", X / "Pendulum-v1")
    before = load_checkpoint(ranked(X / "Pendulum-v1")[-1])
    assert unity_rl.export(X)["models"]
    steps = before.steps + 20
    unity_rl.train("ddpg", run_id="x", resume=True, env="gym:Pendulum-v1", max_steps=steps)
    after = load_checkpoint(ranked(X / "Pendulum-v1")[-1])
    assert (after.steps, after.settings) == (steps, before.settings)
    assert "configuration.yaml is missing" in caplog.text


def test_a_released_run_that_lost_its_record_keeps_its_flags(caplog):
    shutil.copytree(STORED / "ddpg", X)
    os.truncate(X / "run_logs" / "given_config.json", 50)
    gamma = unity_rl.check(X / "configuration.yaml")["algorithm"]["gamma"]
    unity_rl.train({"algorithm": {"name": "ddpg", "gamma": 0.5}}, run_id="x", resume=True)
    assert unity_rl.check(X / "configuration.yaml")["algorithm"]["gamma"] == gamma != 0.5
    assert "keeps its own value of algorithm.gamma" in caplog.text


@pytest.mark.slow
def test_a_run_that_lost_its_record_and_its_weights_starts_from_its_source_again(scene):
    unity_rl.train(config(max_steps=20), run_id="source")
    unity_rl.train(config(max_steps=20), initialize_from="source")
    shutil.rmtree(X / "A")
    for name in ("A.onnx", "run_logs/given_config.json"):
        (X / name).unlink()
    summary = unity_rl.train(X / "configuration.yaml", resume=True)
    assert summary["behaviors"]["A"]["steps"] == 20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="there the lock keeps the folder in place")
def test_a_folder_that_goes_during_the_final_evaluation_is_made_again(
    scene, final_evaluation, monkeypatch
):
    choose = FinalEvaluation.choose

    def choose_and_delete(*arguments):
        chosen = choose(*arguments)
        shutil.rmtree(X)
        return chosen

    monkeypatch.setattr(FinalEvaluation, "choose", choose_and_delete)
    assert unity_rl.train(config(max_steps=40))["status"] == "finished"
    assert (steps_in(X / "A"), (X / "A.onnx").is_file()) == ([40], True)


@pytest.mark.slow
def test_a_forced_run_that_cannot_save_resumes_apart_from_the_earlier_one(run, monkeypatch):
    train_pendulum(max_steps=200)
    with monkeypatch.context() as patch, pytest.raises(RunError) as failure:
        patch.setattr(RunFolder, "write_checkpoint", raising(FULL))
        train_pendulum(force=True)
    results = re.search(r'`resume=True` `results_dir="(.+)"`', str(failure.value))[1]
    summary = unity_rl.train("sac", resume=True, results_dir=results)
    assert (summary["behaviors"]["Pendulum-v1"]["steps"], steps_in(run / "Pendulum-v1")) == (
        100,
        [200],
    )


@pytest.mark.slow
def test_force_keeps_a_run_of_mlagents_learn_until_it_has_learned(scene, at_step):
    (X / "A").mkdir(parents=True)
    for name in (
        "A/checkpoint.pt",
        "A.onnx",
        "configuration.yaml",
        "A/events.out.tfevents.1.pc.2.0",
    ):
        (X / name).write_text("theirs")
    before, at_step[8] = contents(X), raising(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        unity_rl.train(config(max_steps=40), force=True)
    assert contents(X).items() >= before.items()
    unity_rl.train(config(max_steps=40), force=True)
    assert (len(list(X.glob("A/events*"))), (X / "A" / "checkpoint.pt").exists()) == (1, False)
    assert (X / "mlagents-learn-0" / "A" / "checkpoint.pt").read_text() == "theirs"


@pytest.mark.slow
def test_a_replacement_that_was_killed_midway_is_pointed_out(run):
    train_pendulum()
    shutil.move(run.rename("aside"), run / "replaced-files-1")
    with pytest.raises(InputError, match="move what is in replaced-files-1 up"):
        unity_rl.train("sac", resume=True)


@pytest.mark.slow
def test_a_resume_that_trains_nothing_leaves_the_users_model(scene):
    unity_rl.train(config(max_steps=40))
    model = Path(unity_rl.export(X, deterministic=True)["models"]["A"])
    exported = model.read_bytes()
    unity_rl.train(config(max_steps=40), resume=True, env="standin:maze")
    assert model.read_bytes() == exported
    (X / "A" / "shipped.json").unlink()
    unity_rl.train(config(max_steps=40), resume=True)
    assert model.read_bytes() == exported
    unity_rl.train(config(max_steps=60), resume=True)
    assert model.read_bytes() != exported


def test_a_second_save_of_one_step_replaces_the_first(run, monkeypatch):
    names = iter(["checkpoint-100_elo9.pt", "checkpoint-100_elo1.pt"])
    monkeypatch.setattr("unity_rl.runner.trainer.checkpoint_name", lambda *_: next(names))
    save_last = BehaviorTrainer.save_last
    monkeypatch.setattr(BehaviorTrainer, "save_last", lambda self: (self.save(), save_last(self)))
    train_pendulum()
    assert [path.name for path in ranked(run / "Pendulum-v1")] == ["checkpoint-100_elo1.pt"]


@pytest.mark.extended
def test_a_closed_pipe_does_not_change_the_exit_status(run):
    arguments = "train", "sac", "--env", "gym:Pendulum-v1", "--max-steps", 100, *TINY_FLAGS
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with start_command(*arguments, stderr=subprocess.STDOUT, env=environment) as process:
        process.stdout.close()
    assert (process.returncode, read_summary(run)["status"]) == (0, "finished")
