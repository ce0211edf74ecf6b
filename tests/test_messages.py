"""What users read: the progress line, and advice in the words of the command or of Python."""

import re
import sys

import pytest
from support import TINY, train_pendulum

import unity_rl
from unity_rl.errors import with_arguments
from unity_rl.types import Sensor, Spec


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("Add --resume, or another --run-id.", "Add `resume=True`, or another `run_id`."),
        ("The run's --env isn't --env-args.", "The run's `env` isn't `env_args`."),
        ("--out is a.png. Use --video FILE.", "`out` is a.png. Use `video=FILE`."),
        ("Use --package-version 2.0.1.", 'Use `package_version="2.0.1"`.'),
        (
            "Use --set a.b=true, --set c=0.5.",
            'Use `overrides={"a.b": True}`, `overrides={"c": 0.5}`.',
        ),
        ('Add --set "a={Old one: B2}".', 'Add `overrides={"a": {"Old one": "B2"}}`.'),
        ("Once: --env /a --env-args --seed 1", "Once: `env=\"/a\"` `env_args=['--seed', '1']`"),
        ("It failed. Run again with --debug to see where.", "It failed."),
    ],
)
def test_flags_become_arguments(flags, arguments):
    assert with_arguments(flags) == arguments


def test_the_users_own_words_stay():
    message = (
        "'a --force' is in /x/--seed/--out and /my --force dir. Run unity-rl export R --out o.\n"
        "    the game says: unknown option --seed\n--resume-all and --out.onnx are not flags."
    )
    assert with_arguments(message, ("/my --force dir",)) == message


def test_python_hears_of_arguments_and_the_command_of_flags(cli, caplog):
    with pytest.raises(unity_rl.InputError, match=r"in a --force b.*Check `run_id`"):
        unity_rl.train("sac", results_dir="a --force b", resume=True)
    assert "Check --run-id" in cli("train", "sac", "--resume")[2]
    caplog.clear()
    unity_rl.check("sac", overrides={"env": "Missing"})
    assert "`env`" in caplog.text
    assert "--env" in cli("check", "sac", "--set", "env=Missing")[2]


@pytest.mark.slow
def test_the_progress_line_has_the_time_left_the_lesson_and_elo(capsys, monkeypatch):
    monkeypatch.setattr("unity_rl.runner.callbacks._LINE_SECONDS", 0)
    until = {"behavior": "Nim", "measure": "progress", "threshold": 0.5}
    lessons = [{"name": "Easy", "value": 1, "completion_criteria": until}, {"value": 2}]
    more = {"self_play": {}, "environment_parameters": {"size": {"curriculum": lessons}}}
    unity_rl.train("sac", env="standin:nim", max_steps=200, overrides=TINY | more)
    output = capsys.readouterr().out
    assert re.search(r"Nim: step \d+ of 200, [\d:]+ left, .*, Elo \d+, lesson 0 \('Easy'\)", output)
    assert "lesson 1" in output.splitlines()[-1]


def test_the_last_progress_line_comes_before_the_news_of_the_last_save(caplog, capsys):
    caplog.set_level("INFO")
    caplog.handler.setStream(sys.stdout)
    train_pendulum()
    output = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)  # pytest's colours
    assert re.search(r"step 100 of 100.*\nINFO.* Saved ", output)


@pytest.mark.slow
def test_an_evaluation_is_shown_beside_the_best_so_far(caplog):
    caplog.set_level("INFO")
    evaluation = {"interval": 20, "episodes": 1, "max_episode_steps": 3}
    train_pendulum(overrides=TINY | {"evaluation": evaluation}, seed=0)
    lines = re.findall(r"mean return (\S+) over.*so far scored (\S+)\.", caplog.text)
    scores, bests = ([float(each) for each in column] for column in zip(*lines, strict=True))
    assert bests == [max(scores[: number + 1]) for number in range(5)] != scores


def test_a_spec_names_its_sensors_and_only_the_actions_that_it_has():
    eyes, camera = Sensor("Eyes", (8,)), Sensor("", (3, 20, 30))
    assert str(Spec((eyes,), 2)) == "1 sensor ('Eyes': 8 values) and 2 continuous actions"
    assert str(Spec((eyes, camera), 1, (3, 2))) == (
        "2 sensors ('Eyes': 8 values, 3x20x30 values), 1 continuous action and "
        "2 discrete branches (3 and 2 choices)"
    )
    assert str(Spec((), 0)) == "no sensors and no actions"
    assert Spec((eyes,), 2).fits(Spec((Sensor("Renamed", (8,)),), 2))
