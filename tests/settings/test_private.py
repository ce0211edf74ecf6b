"""Run folders get shared: they give nothing away, and nothing is launched on their word."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from scripted_pool import STILL, config
from support import TINY, train_pendulum

import unity_rl
from unity_rl import InputError
from unity_rl.envs import maze
from unity_rl.envs.recorder import record
from unity_rl.pools.fingerprint import game_fingerprint
from unity_rl.settings.private import conceal, is_concealed, private_folder, reveal
from unity_rl.settings.run import EnvSettings

X = Path("results/x")
SECRET = ["--api-key", "hunter2"]
COMMANDS = {
    "eval": lambda **given: unity_rl.evaluate(X, episodes=1, **given),
    "eval a model": lambda **given: unity_rl.evaluate(X / "A.onnx", episodes=1, **given),
    "resume": lambda **given: unity_rl.train("ppo", run_id="x", resume=True, **given),
    "inference": lambda **given: unity_rl.train(
        "ppo", run_id="x", resume=True, inference=True, max_steps=8, **given
    ),
    "repeat": lambda **given: unity_rl.train(
        X / "configuration.yaml", run_id="y", force=True, **given
    ),
}


@pytest.fixture
def log_in(monkeypatch, tmp_path_factory):
    """As a user who has no private record yet."""

    def switch():
        monkeypatch.setenv("UNITY_RL_PRIVATE_DIR", str(tmp_path_factory.mktemp("user")))

    switch()
    return switch


@pytest.fixture
def launched(scene, log_in):
    """Train on a build with a secret. Returns a function that gives the latest launch since."""
    unity_rl.train(config(max_steps=20, env="Builds/Game"), env_args=SECRET)
    scene.pools.clear()
    return lambda: [(each.env, list(each.env_args)) for each in scene.pools][-1:]


def edit(run, **values):
    path = run / "configuration.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | values, sort_keys=False))


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_runs_maker_needs_no_flags_even_once_it_has_moved(command, launched, monkeypatch):
    build = str(Path("Builds/Game").absolute())
    shutil.move(X, Path("elsewhere", X))
    monkeypatch.chdir("elsewhere")
    COMMANDS[command]()
    assert launched() == [(build, SECRET)]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_anyone_else_is_asked_for_the_build(command, launched, log_in, caplog):
    log_in()
    with pytest.raises(InputError, match=r"'Game'.*Add `env`"):
        COMMANDS[command]()
    assert not launched()
    COMMANDS[command](env=Path("/my/Game").absolute())
    assert launched() == [(str(Path("/my/Game").absolute()), [])]
    assert "starts without the run's env_args" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("command", list(COMMANDS)[:-1])
@pytest.mark.parametrize("env", ["/their/program", "gym:their_module:Game-v0"])
def test_what_a_run_folder_names_is_never_launched(command, env, launched):
    edit(X, env=env, env_args=["--wipe"])
    with pytest.raises(InputError, match=rf"{env}.*env_args=\['--wipe"):
        COMMANDS[command]()
    assert not launched()
    COMMANDS[command](env=Path("/my/Game").absolute())
    assert launched() == [(str(Path("/my/Game").absolute()), [])]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["eval", "resume"])
def test_the_owner_of_an_older_run_is_asked_once(command, launched, log_in):
    Path("Game").touch()
    build = str(Path("Game").absolute())
    edit(X, env=build, env_args=SECRET)
    log_in()
    COMMANDS[command](env="Game", env_args=SECRET)
    for each in COMMANDS.values():
        each()
        assert launched() == [(build, SECRET)]
    COMMANDS["eval"](env="Other")  # which is only for that once
    COMMANDS["eval"]()
    assert launched() == [(build, SECRET)]


@pytest.mark.slow
def test_an_answer_is_remembered_anew_once_its_build_has_moved(launched, log_in):
    log_in()
    for name in ("First", "Second"):
        Path(name).touch()
        COMMANDS["eval"](env=name)
        COMMANDS["eval"]()
        assert launched() == [(str(Path(name).absolute()), [])]
        Path(name).unlink()


@pytest.mark.slow
def test_a_network_path_in_a_run_is_not_opened(launched):
    edit(X, algorithm=STILL | {"gail": {"path": r"\\their-host\share\a.demo"}})
    with pytest.raises(InputError, match=r"'a\.demo'.*overrides=..algorithm\.gail\.path"):
        COMMANDS["resume"]()


def test_the_digest_of_a_game_cannot_be_used_to_guess_its_arguments(build, log_in):
    settings = EnvSettings(env=str(build), env_args=("--pin", "4711"))
    own = game_fingerprint(settings)
    assert game_fingerprint(settings) == own
    log_in()
    assert game_fingerprint(settings) != own


@pytest.mark.slow
def test_a_config_that_the_user_names_is_their_own_choice(launched, log_in):
    build = str(Path("Game").absolute())
    edit(X, env=build, env_args=SECRET)
    log_in()
    unity_rl.train(X / "configuration.yaml", run_id="y")
    assert launched() == [(build, SECRET)]
    unity_rl.train(config(env="Game", env_args=SECRET, max_steps=20), resume=True)
    assert launched() == [(build, SECRET)]


@pytest.mark.slow
def test_a_file_of_mlagents_learn_takes_no_arguments_from_the_run(scene):
    theirs = {"default_settings": {"max_steps": 8}, "env_settings": {"env_path": "Game"}}
    unity_rl.train(theirs, run_id="x")
    edit(X, env_args=["--wipe"])
    unity_rl.train(theirs, run_id="x", resume=True)
    assert not scene.pools[-1].env_args


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "env", "passed"),
    [
        (["--areas", "2"], None, True),
        (["--areas", "2"], "/my/Game", False),
        (["--areas", "2", "--record", "/my/thesis"], None, False),
        (["-logFile", "/my/thesis"], None, False),
    ],
)
@pytest.mark.parametrize("command", ["eval", "resume"])
def test_a_stand_in_needs_no_trust_but_for_its_files(command, stored, env, passed, scene, log_in):
    unity_rl.train(config(max_steps=20), env_args=stored)
    assert "thesis" not in (X / "configuration.yaml").read_text()
    edit(X, env_args=stored)
    log_in()
    COMMANDS[command](env=env)
    assert list(scene.pools[-1].env_args) == stored * passed


@pytest.mark.slow
def test_a_module_is_imported_only_for_its_maker_and_from_its_place(log_in, monkeypatch, tmp_path):
    source = "import gymnasium\ngymnasium.register('Shared-v0', {!r}, max_episode_steps=5)\n"
    source = source.format("gymnasium.envs.classic_control:PendulumEnv")
    Path("shared_game.py").write_text(source)
    monkeypatch.setattr(sys, "path", sys.path[:])
    run = train_pendulum(env="gym:shared_game:Shared-v0")["run"]

    def evaluate_afresh_in(folder):
        sys.path[:] = [each for each in sys.path if each != str(tmp_path)]
        sys.modules.pop("shared_game", None)
        monkeypatch.chdir(folder)
        return unity_rl.evaluate(run, episodes=1)

    with pytest.warns(UserWarning, match="Overriding"):
        assert evaluate_afresh_in("results")["complete"]
    Path(run, "shared_game.py").write_text("raise SystemExit('a namesake ran')")
    with pytest.raises(InputError, match="import the module 'shared_game'"):
        evaluate_afresh_in(run)
    log_in()
    with pytest.raises(InputError, match="import the module 'shared_game'"):
        evaluate_afresh_in(tmp_path)
    assert "shared_game" not in sys.modules


def everything_written(run):
    for path in run.rglob("*"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                yield from ((path, archive.read(name)) for name in archive.namelist())
        elif path.is_file() and not path.name.startswith("Player-"):
            yield path, path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["ours", "theirs"])
def test_no_secret_and_no_path_is_written(whose, program, tmp_path, log_in):
    home = tmp_path / "alice"
    home.mkdir()
    demo, table = home / "maze.demo", home / "actions.demo"
    for path in (demo, table):
        path.write_bytes(record(maze.maze(np.random.default_rng(0)), maze.expert, episodes=2))
    (script := tmp_path / "game.py").write_text(
        "import runpy, sys\n"
        f"sys.argv = [each for each in sys.argv if each not in {SECRET!r}]\n"
        "runpy.run_module('unity_rl.envs.maze', run_name='__main__')\n"
    )
    game = program(home / "Game", script)
    if whose == "ours":
        parts = {"gail": {"path": "alice/maze.demo"}, "warmup": {"table": str(table)}}
        given, flags = {"env": str(game), "algorithm": parts}, TINY | {"env_args": SECRET}
    else:
        given, flags = (
            {
                "behaviors": {"Maze": {"behavioral_cloning": {"demo_path": str(demo)}}},
                "env_settings": {"env_path": "alice/Game", "env_args": SECRET},
            },
            {},
        )
    options = {"results_dir": home / "results", "overrides": flags, "max_steps": 40}
    unity_rl.train(given, run_id="first", **options)
    summary = unity_rl.train(given, run_id="x", initialize_from="first", **options)
    run = home / "results" / "x"
    assert (summary["run"], summary["models"]) == (str(run), {"Maze": str(run / "Maze.onnx")})

    written = list(everything_written(run))
    assert {path.suffix for path, _ in written} >= {".pt", ".onnx", ".json", ".yaml"}
    for word in (b"alice", b"hunter2", b"api-key", tmp_path.name.encode()):
        assert not [path for path, data in written if word in data]
    assert unity_rl.check(run / "configuration.yaml")["env_args"] == SECRET
    if whose == "ours":
        log_in()
        with pytest.raises(InputError, match=r"'maze.demo'.*algorithm.gail.path.: PATH"):
            unity_rl.train("sac", run_id="x", resume=True, results_dir=run.parent, env=game)
        unity_rl.train(given, run_id="x", resume=True, **options)


def test_references_open_only_under_their_own_kind_of_key(log_in):
    plain = {
        "env": "C:\\Users\\alice\\Game.exe",
        "env_args": SECRET,
        "results_dir": "results",
        "flags": {"algorithm.gail.path": "a.demo", "environment_parameters.table": "3"},
        "environment_parameters": {"path": "2"},
        "algorithm": {"options": {"weights": "/home/alice/w.npy", "path": "short"}},
    }
    hidden = conceal(plain)
    assert "alice" not in json.dumps(hidden)
    assert (reveal(hidden), conceal(hidden), conceal(plain)) == (plain, hidden, hidden)
    assert hidden["environment_parameters"] == plain["environment_parameters"]
    assert hidden["flags"]["environment_parameters.table"] == "3"
    assert is_concealed(reveal({"env": hidden["flags"]["algorithm.gail.path"]})["env"])
    if sys.platform != "win32":
        assert {path.stat().st_mode & 0o077 for path in private_folder().iterdir()} == {0}
    log_in()
    assert reveal(hidden) == hidden != conceal(plain)


@pytest.mark.parametrize("text", ["", "null", "[]", "{}"])
def test_a_damaged_private_record_counts_as_none(text, log_in):
    hidden = conceal({"env": "Game"})
    for path in private_folder().iterdir():
        path.write_text(text)
    assert reveal(hidden) == hidden


def test_a_run_goes_ahead_where_no_private_record_can_be_kept(scene, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("UNITY_RL_PRIVATE_DIR", "file/folder")
    assert unity_rl.train(config(env="Game", max_steps=8), env_args=SECRET)["models"]
    assert caplog.text.count("UNITY_RL_PRIVATE_DIR") == 1
    assert "hunter2" not in (X / "configuration.yaml").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs special rights")
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_no_write_follows_a_link_to_a_file(link, scene, tmp_path):
    unity_rl.train(config(max_steps=20))
    mine = tmp_path / "thesis"
    mine.write_text("mine")
    names = "A.onnx", "plot.png", "summary.json", "configuration.yaml", "A/shipped.json"
    for command in (unity_rl.export, unity_rl.plot, lambda _: COMMANDS["resume"](max_steps=40)):
        for name in (*(f"{name}.partial" for name in names), "A.onnx", "plot.png"):
            (X / name).unlink(missing_ok=True)
            link(mine, X / name)
        command(X)
        assert mine.read_text() == "mine"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="making a link needs special rights")
@pytest.mark.parametrize("name", ["A", "A/replay", "run_logs", "run_logs/evaluation", ".lock"])
def test_a_link_out_of_the_run_is_refused(name, scene, tmp_path):
    unity_rl.train(config(max_steps=20, algorithm=STILL))
    if name != ".lock":
        (X / name).mkdir(exist_ok=True)
    (X / name).touch()
    outside = (X / name).rename(tmp_path / "outside")
    (X / name).symlink_to(outside)
    before = sorted(outside.rglob("*"))
    for options in ({"resume": True}, {"force": True}):
        with pytest.raises(InputError, match="is a link to"):
            unity_rl.train(config(max_steps=40), **options)
    assert sorted(outside.rglob("*")) == before
