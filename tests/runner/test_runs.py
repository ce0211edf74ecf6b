"""Training, evaluating and the run folder, through the API and the command."""

import json
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import torch
from probes import Probe
from support import TINY, TINY_FLAGS, logged_scalars, player_notes, read_summary, train_pendulum

import unity_rl
from unity_rl import InputError
from unity_rl.runner import context, episodes
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.folder import RunFolder, replacing
from unity_rl.storage.ranking import highest_scoring, prune_checkpoints, ranked


@pytest.mark.extended
def test_the_general_preset_learns_an_unseen_build_from_the_command_line(cli, build, run):
    status, output, _ = cli(
        *("train", "sac", "--env", build.relative_to(Path.cwd()), "--num-envs", 2, "--seed", 1),
        *("--max-steps", "6e3", "--env-args", "--agents", 10, "--observations", 6),
    )
    assert status == 0
    assert "steps/s" in output
    assert "\r" not in output
    summary = read_summary(run)
    assert (summary["status"], summary["restarts"]) == ("finished", 0)
    result = summary["behaviors"]["Fake"]
    assert (result["steps"], result["episodes"]) == (6000, 600)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(run)  # the stored path of the build holds from anywhere
        status, output, _ = cli("eval", ".", "--episodes", 25, "--json", "--deterministic")
    scores = json.loads(output)["behaviors"]["Fake"]
    assert (status, scores["episodes"], scores["mean_length"]) == (0, 25, 10)
    assert scores["mean_return"] > 8.5  # of 10; always answering 0 gets 6


def test_the_run_folder_and_tensorboard(train_fake, run):
    summary = train_fake("--reward 0.5", {"log_interval": 100, "algorithm.steps_per_update": 4})
    assert (summary["run"], summary["models"]) == (str(run), {"Fake": str(run / "Fake.onnx")})
    assert read_summary(run) == summary | {"run": "sac", "models": {"Fake": "Fake.onnx"}}
    expected = {"steps": 200, "updates": (196 - 40) // 4, "episodes": 20, "mean_return": 5}
    assert summary["behaviors"]["Fake"].pop("shipped")["step"] == 200
    assert summary["behaviors"] == {"Fake": expected}
    assert (run / "Fake" / "checkpoint-200_return5.pt").is_file()
    assert (run / "run_logs" / "Player-0.log").is_file()
    assert unity_rl.check(run / "configuration.yaml")["log_interval"] == 100
    scalars = logged_scalars(run / "Fake")
    assert scalars["Environment/Cumulative Reward"] == {100: 5, 200: 5}
    assert scalars["Environment/Episode Length"] == {100: 10, 200: 10}
    assert scalars["Losses/Q1 Loss"].keys() == {100, 200}
    assert scalars["Policy/Replay Size"] == {100: 96, 200: 196}


def test_the_stored_configuration_repeats_a_run_with_several_players(train_fake, run):
    train_fake(num_envs=2, seed=None)
    unity_rl.train(run / "configuration.yaml", run_id="again")
    assert player_notes(run, 1)[1] == player_notes(run.with_name("again"), 1)[1]


def test_a_late_behaviour_gets_its_own_policy_and_its_own_steps(train_fake, run):
    behaviors = train_fake("--late-behavior 30")["behaviors"]
    assert {name: each["steps"] for name, each in behaviors.items()} == {"Fake": 200, "Late": 200}
    scores = unity_rl.evaluate(run, episodes=3)["behaviors"]
    assert {name: each["episodes"] for name, each in scores.items()} == {"Fake": 3, "Late": 3}


def test_a_behaviour_that_leaves_does_not_hold_the_run(train_fake, monkeypatch):
    monkeypatch.setattr(episodes, "ABSENT_EXCHANGES", 20)
    summary = train_fake("--late-behavior 5 --late-behavior-leaves 10")
    behaviors, (unmet,) = summary["behaviors"], summary["unmet"]
    assert "'Late' left the scene after 20 of its 200 steps" in unmet
    assert (behaviors["Fake"]["steps"], behaviors["Late"]["steps"]) == (200, 20)


def test_a_target_needs_a_hundred_episodes(train_fake):
    summary = train_fake("--reward 1", {"target_return": 10}, max_steps=10**5)
    # The first four were played by chance, in warm-up.
    assert (summary["status"], summary["behaviors"]["Fake"]["episodes"]) == ("solved", 104)


@pytest.mark.slow
def test_the_stand_in_trains_and_evaluates():
    summary = unity_rl.train("reacher_classic", max_steps=2000, num_envs=2)
    assert summary["behaviors"]["Reacher"]["updates"] == 19
    scores = unity_rl.evaluate(summary["run"], episodes=2)["behaviors"]["Reacher"]
    assert scores["mean_length"] == 1000


def test_inspect(cli, build):
    options = ["--protocol", "1.0.0", "--branches", "3", "2", "--late-behavior", "7"]
    status, output, _ = cli("inspect", build, "--json", "--env-args", *options)
    expected = {
        "agents": 4,
        "sensors": [{"name": "Eyes", "shape": [3], "dtype": "float32", "role": "plain"}],
        "continuous_actions": 0,
        "discrete_branches": [3, 2],
    }
    behaviors = json.loads(output)["behaviors"]
    assert all(each.pop("random_play")["steps"] for each in behaviors.values())
    assert (status, behaviors) == (0, {"Fake": expected, "Late": expected})
    assert "agents: 20\n  sensor: [33]" in cli("inspect", "standin:reacher")[1]


def test_check_starts_nothing_and_only_warns_of_a_missing_build(cli, tmp_path):
    status, output, errors = cli("check", "sac", "--set", "env=Missing")
    assert (status, list(tmp_path.iterdir())) == (0, [])
    assert output.startswith("# This config is valid, but it has 1 warning.\n")
    assert "env: Missing" in output
    assert "warning: Found no Unity build" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train sac", "No environment is set"),
        ("train pendulum --nun-envs 2", "Did you mean --num-envs?"),
        ("train pendulum --num-envs 0", "'num_envs' is '0'"),
        ("train pendulum --set gamma", "KEY=VALUE"),
        ("train pendulum --set device=cuda:99", "device=cpu"),
        ("eval nowhere", "not a run folder"),
        ("eval missing.onnx --env standin:3dball", "Cannot read missing.onnx"),
        ("eval nowhere --video a.avi", ".mp4 or .gif"),
        ("export nowhere", "not a run folder"),
        ("plot nowhere", "no TensorBoard points"),
        ("plot nowhere --smoothing 1", "below 1"),
        ("train pendulum --resume", "no run to resume"),
        ("train pendulum --resume --force", "not allowed with"),
        ("train pendulum --resmue", "Did you mean --resume?"),
    ],
)
def test_bad_input_exits_2_without_a_traceback(arguments, message, cli, tmp_path):
    status, _, errors = cli(*arguments.split())
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert message in errors
    assert "Traceback" not in errors


def test_debug_shows_the_traceback(cli):
    assert "Traceback" in cli("train", "sac", "--debug")[2]


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    train_pendulum()
    assert "100%|" in capsys.readouterr().out


@pytest.mark.slow
def test_an_existing_run_is_kept_unless_forced(cli, run):
    train_pendulum()
    (run / "Pendulum-v1" / "notes.txt").write_text("mine")
    (run / "mine.onnx").touch()
    status, _, errors = cli("train", "sac", "--env", "gym:Pendulum-v1")
    assert (status, "--force" in errors, "--run-id" in errors) == (2, True, True)
    assert cli("train", "sac", "--env", "mistyped", "--force")[0] == 2
    assert cli("train", "sac", "--env", "standin:reacher", "--force", "--env-args", "-x")[0] == 1
    assert [path.name for path in run.glob("*/*.pt")] == ["checkpoint-100.pt"]
    assert read_summary(run)["status"] == "finished"
    assert unity_rl.check(run / "configuration.yaml")["env"] == "gym:Pendulum-v1"

    command = ["train", "sac", "--env", "gym:CartPole-v1", "--max-steps", 20, "--force"]
    assert cli(*command, *TINY_FLAGS)[0] == 0
    assert [path.name for path in run.glob("*/*.pt")] == ["checkpoint-20.pt"]
    assert [path.name for path in (run / "Pendulum-v1").iterdir()] == ["notes.txt"]
    assert {path.name for path in run.glob("*.onnx")} == {"mine.onnx", "CartPole-v1.onnx"}


def test_the_latest_checkpoints_and_the_best_are_kept(tmp_path):
    for name in ["1_return9", "2_return3", "3_return4", "10_return5"]:
        (tmp_path / f"checkpoint-{name}.pt").touch()
    prune_checkpoints(tmp_path, keep=2, spared=highest_scoring(tmp_path, 0))
    assert {path.stem[11:] for path in tmp_path.iterdir()} == {
        "1_return9",
        "3_return4",
        "10_return5",
    }


def test_repeated_set_flags_add_up(cli):
    output = cli("check", "sac", "--set", "engine={width: 9}", "--set", "engine={height: 7}")[1]
    assert "width: 9\n  height: 7" in output


def test_a_behaviour_that_was_never_trained_stands_idle_in_evaluation(train_fake, run, caplog):
    train_fake()
    scores = unity_rl.evaluate(run, env_args=["--late-behavior", "3"])["behaviors"]
    assert list(scores) == ["Fake"]
    assert "no policy for 'Late'" in caplog.text


def test_impatient_signals_cannot_interrupt_a_save(monkeypatch):
    monkeypatch.setattr(context, "_HANG_SECONDS", -1)
    reached = []
    with pytest.raises(KeyboardInterrupt), context.deferred_signals() as check_stop:
        with pytest.raises(KeyboardInterrupt):  # the way out while nothing checks
            signal.raise_signal(signal.SIGINT)
        with pytest.raises(unity_rl.UnityRLError, match="SIGINT"):
            check_stop()
        signal.raise_signal(signal.SIGINT)
        reached.append("the end of the save")
    assert reached


def test_a_failed_launch_does_not_block_the_next_attempt(train_fake):
    with pytest.raises(unity_rl.RunError):
        train_fake("--fail exit --at=-1")
    assert train_fake()["status"] == "finished"


def test_two_trainers_cannot_share_a_folder(run):
    with RunFolder(run).claim(force=False), pytest.raises(InputError, match="Another trainer"):
        train_pendulum(force=True)


def test_a_players_behaviour_name_is_never_a_path(tmp_path):
    folder = RunFolder(tmp_path)
    names = [
        "../up",
        "/root",
        "..",
        "",
        "a\\b",
        "C:x",
        "NUL",
        "run_logs",
        "summary.json",
        "x" * 999,
    ]
    paths = [folder.behavior(name) for name in [*names, "a\0b", "é" * 200, "Walker", "walker"]]
    assert {path.resolve().parent for path in paths} == {tmp_path}
    assert len({path.name.casefold() for path in paths}) == len(paths)
    assert not {path.name for path in paths} & {"NUL", "run_logs", "summary.json"}
    assert folder.behavior("My Agént.v2").name == "My Agént.v2"


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write(b"new")
        raise OSError("full")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


def test_best_and_latest(tmp_path):
    names = ["5", "9_return-3.5", "20_eval-9", "80_return1.2e+05", "100_return7"]
    for name in names:
        (tmp_path / f"checkpoint-{name}.pt").touch()
    assert [path.stem[11:] for path in ranked(tmp_path)] == names
    assert [path.stem[11:] for path in highest_scoring(tmp_path, 0)] == names[2:4]
    assert [path.stem[11:] for path in highest_scoring(tmp_path, 81)] == names[4:]


def test_loading_a_checkpoint_never_runs_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"format_version": 1, "spec": Touch()}, tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(Touch(), protocol=2))
    for name in ("a.pt", "b.pt"):
        with pytest.raises(InputError, match="not a unity-rl checkpoint"):
            load_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_newer_checkpoint_asks_for_an_upgrade(tmp_path):
    torch.save({"format_version": 99}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="Upgrade"):
        load_checkpoint(tmp_path / "a.pt")


@pytest.mark.slow
def test_evaluating_on_another_shape_names_both(run):
    train_pendulum()
    with pytest.raises(InputError, match=r"3 values.*2 values"):
        unity_rl.evaluate(run, env="gym:MountainCarContinuous-v0")


@pytest.mark.slow
def test_evaluation_does_not_favour_short_episodes(run):
    lengths = iter([1, 30] * 10)

    def make():
        length = next(lengths)
        return Probe(lambda state, action: (state + 1, 1.0, state + 1 == length, False))

    gymnasium.register("Uneven-v0", make)
    train_pendulum(env="gym:Uneven-v0")
    assert unity_rl.evaluate(run, episodes=2)["behaviors"]["Uneven-v0"]["mean_return"] == 15.5


@pytest.mark.slow
def test_training_leaves_the_callers_torch_as_it_was():
    before = torch.get_rng_state(), torch.get_num_threads()
    train_pendulum(overrides=TINY | {"threads": 2})
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


@pytest.mark.slow
def test_players_are_launched_before_torch_is_imported():
    """Each takes seconds to load, so a run's start depends on their doing that side by side."""
    program = """
import sys
from unity_rl.cli.main import main

def note(event, details):
    if event == "subprocess.Popen" and "--mlagents-port" in str(details[1]):
        print("torch at the launch:", "torch" in sys.modules)

sys.addaudithook(note)
main("train sac --env standin:maze --max-steps 8 --set final_evaluation_seconds=0".split())
print("torch at the end:", "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "torch at the launch: False" in output
    assert "torch at the end: True" in output
