import io
import json
import shutil
import socket
import sys
from pathlib import Path

import peer
import pytest
import torch
import yaml
from huggingface_hub import ModelCard, constants
from mock_hub import TOKEN, MockHub
from scripted_pool import STILL
from support import logged_scalars

import unity_rl
from unity_rl import InputError, RunError
from unity_rl.integrations.card import model_card
from unity_rl.settings.loading import read_config
from unity_rl.storage.events import EventLog
from unity_rl.storage.folder import RunFolder

REPO, RUN, PULLED = "ada/model", Path("results/x"), Path("results/model")
RELEASED = peer.STORED.with_name("format_4")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:httpx2")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The library talks to the mock, and can reach nothing else."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    server = MockHub()
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.delenv("HF_OIDC_RESOURCE", raising=False)
    for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    for name, value in {  # which it read from the environment at its import
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        **dict.fromkeys(
            ["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET"], False
        ),
    }.items():
        monkeypatch.setattr(constants, name, value)
    with server:
        yield server
        server.shutdown()


def train(**arguments):
    config = {"env": "standin:nim", "algorithm": STILL, "seed": 0}
    return unity_rl.train(config, **{"run_id": "x", "max_steps": 40} | arguments)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def holding(text, files):
    return [name for name, data in files.items() if text.encode() in name.encode() + data]


@pytest.mark.slow
def test_a_run_goes_up_without_what_is_private_and_comes_back_usable(hub, scene, cli, tmp_path):
    train(env_args=["--key", "hunter2"], results_dir=tmp_path / "results")
    (RUN / "A" / "replay").mkdir()
    for name in ("A/replay/rows-0-9.npz", "run_logs/Player-0.log", "A/A-7.onnx.partial", "my.txt"):
        (RUN / name).write_text("hunter2")
    (RUN / "A" / "A-8.onnx").symlink_to(peer.STORED / "nim" / "Nim.onnx")
    before = files_in(RUN)
    status, output, errors = cli("push", RUN, REPO)
    assert (status, output.split()[-1], files_in(RUN)) == (0, f"{hub.url}/{REPO}", before)

    pushed = hub.repositories[REPO]
    (checkpoint,), (events,) = (
        holding("A/checkpoint-", dict.fromkeys(pushed, b"")),
        RUN.glob("A/events*"),
    )
    assert pushed.keys() == {
        *(".gitattributes", "README.md", "config.json", "configuration.yaml", "summary.json"),
        *("A.onnx", "A/A-40.onnx", "A/shipped.json", checkpoint, f"A/{events.name}"),
        *("run_logs/given_config.json", "run_logs/training_status.json", "A/episodes.csv"),
    }
    assert torch.load(RUN / checkpoint)["experience"]
    assert torch.load(io.BytesIO(pushed[checkpoint]))["experience"] is None
    for secret in ("hunter2", str(tmp_path), TOKEN):
        assert not holding(secret, pushed | {"printed": errors.encode()})
    assert json.loads(pushed["config.json"])["behaviors"]["A"]["trainer_type"] == "ppo"
    card = ModelCard(pushed["README.md"].decode()).data
    assert (card.library_name, card.tags[-1]) == ("ml-agents", "ML-Agents-A")
    assert not any("torch" in each for each in hub.user_agents)  # which is its telemetry
    assert not constants.HF_HUB_DISABLE_TELEMETRY

    assert unity_rl.pull(REPO)["run"] == str(PULLED.absolute())
    assert (PULLED / "A.onnx").read_bytes() == before["A.onnx"]
    assert (PULLED / "A/episodes.csv").read_bytes() == before["A/episodes.csv"]
    assert logged_scalars(PULLED / "A") == logged_scalars(RUN / "A") != {}
    assert unity_rl.evaluate(PULLED, episodes=1)["behaviors"]["A"]["step"] == 40
    assert Path(unity_rl.export(PULLED, out="a.onnx")["models"]["A"]).is_file()
    assert train(run_id="y", initialize_from=PULLED)["status"] == "finished"
    assert train(run_id="model", resume=True, max_steps=60)["behaviors"]["A"]["steps"] == 60


def test_episodes_travel_whole_and_as_numbers_only(hub, scene, caplog):
    train()
    header, *rows = (RUN / "A/episodes.csv").read_bytes().splitlines(keepends=True)
    (RUN / "A/episodes.csv").write_bytes(b"".join([b"hunter2\n", *rows[:5], b"40,0."]))
    (RUN / "A/episodes-waiting.csv").write_bytes(b"".join([header, *rows[5:]]))
    unity_rl.push(RUN, REPO)
    files = hub.repositories[REPO]
    assert files["A/episodes.csv"] == b"".join([header, *rows])
    files |= {"A/episodes.csv": b"=1+1\n" + rows[0], "B/episodes.csv": header + b"=1+1\n"}
    assert "B/episodes.csv" not in unity_rl.pull(REPO)["files"]
    assert (PULLED / "A/episodes.csv").read_bytes() == header + rows[0]
    assert "not a table of episodes" in caplog.text


def test_a_run_of_the_first_release_loses_its_paths_and_gains_behaviors(hub):
    assert len(holding("/project", files_in(RELEASED / "ppo_maze"))) == 3
    unity_rl.push(RELEASED / "ppo_maze", REPO)
    assert not holding("/project", hub.repositories[REPO])
    assert list(json.loads(hub.repositories[REPO]["config.json"])["behaviors"]) == ["Maze"]
    assert len(hub.parts) > 1  # its checkpoint went up in parts
    unity_rl.pull(REPO)
    assert unity_rl.export(PULLED)["models"].keys() == {"Maze"}


@pytest.fixture
def their_run():
    """With private values wherever mlagents-learn writes them."""
    shutil.copytree(peer.STORED / "nim", RUN)
    config = yaml.safe_load((RUN / "configuration.yaml").read_text())
    config["env_settings"] |= {"env_path": "/home/grace/Nim", "env_args": ["--key", "grace"]}
    config["checkpoint_settings"]["results_dir"] = "C:\\Users\\grace"
    config["behaviors"]["Nim"]["init_path"] = "/home/grace/checkpoint.pt"
    (RUN / "configuration.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    status = RUN / "run_logs" / "training_status.json"
    status.write_text(status.read_text().replace("results/nim", "/home/grace/nim"))
    (RUN / "run_logs" / "timers.json").write_text('{"command_line_arguments": "grace"}')
    log = EventLog(RunFolder(RUN), RUN / "Nim", 0)
    log.write_text(0, "Hyperparameters", "init_path: /home/grace/checkpoint.pt")
    log.write(5, {"Score": 2.0})
    next(RUN.glob("Nim/events*")).rename(RUN / "Nim/events.out.tfevents.17.grace-pc.31.0")


def test_a_run_of_mlagents_learn_goes_both_ways_with_their_flags(hub, their_run, cli):
    flags = "--run-id=x", f"--local-dir=./{RUN}", f"--repo-id={REPO}", "--commit-message=First"
    assert cli("push", *flags, "--configfile-name=configuration.yaml")[0] == 0
    assert hub.messages == ["First"]
    assert not holding("grace", hub.repositories[REPO])
    assert cli("pull", f"--repo-id={REPO}", "--local-dir=./downloads")[0] == 0
    pulled = files_in(Path("downloads/model"))
    for name in ("Nim.onnx", "Nim/Nim-12007.onnx", "Nim/Nim-12007.pt", "Nim/checkpoint.pt"):
        assert pulled[name] == (RUN / name).read_bytes()
    final = json.loads(pulled["run_logs/training_status.json"])["Nim"]["final_checkpoint"]
    assert final["file_path"] == "results/x/Nim.onnx"
    assert final["auxillary_file_paths"] == ["results/x/Nim/Nim-12007.pt"]
    assert logged_scalars(Path("downloads/model/Nim")) == {"Score": {5: 2.0}}


@pytest.mark.slow
def test_a_pulled_run_of_mlagents_learn_is_scored_exported_and_trained_from(hub, their_run):
    unity_rl.push(RUN, REPO)
    unity_rl.pull(REPO)
    assert unity_rl.evaluate(PULLED, env="standin:nim", episodes=1)["complete"]
    assert unity_rl.export(PULLED, out="a.onnx")["models"].keys() == {"Nim"}
    given = {"env": "standin:nim", "max_steps": 20, "run_id": "y", "initialize_from": PULLED}
    assert unity_rl.train(peer.STORED / "nim.yaml", **given)["status"] == "finished"


@pytest.mark.parametrize("source", [peer.STORED / "nim", RELEASED / "ppo_switch"])
def test_no_program_that_a_pulled_run_names_is_launched(hub, cli, source):
    program = Path("Game.x86_64").absolute()
    program.write_text("#!/bin/sh\ntouch launched\n")
    program.chmod(0o755)
    files = hub.repositories[REPO] = files_in(source)
    config = yaml.safe_load(files["configuration.yaml"])
    section, key = (
        (config["env_settings"], "env_path") if "behaviors" in config else (config, "env")
    )
    section |= {key: str(program), "timeout_wait": 1}
    files["configuration.yaml"] = yaml.safe_dump(config, sort_keys=False).encode()
    flags = dict.fromkeys(["env", "env_settings.env_path"], str(program))
    record = {"format_version": 2, "config": config, "flags": flags}
    files["run_logs/given_config.json"] = json.dumps(record).encode()
    unity_rl.pull(REPO)
    resume = "--resume", "--run-id", "model"
    own_config = PULLED / "configuration.yaml"
    for command in ("eval", PULLED), ("train", *resume), ("train", own_config, *resume):
        status, _, errors = cli(*command)
        assert (status, "--env" in errors) == (2, True), errors
    assert cli("export", PULLED)[0] == 0
    assert not Path("launched").exists()


@pytest.mark.parametrize("key", [b"env", b"'env '"])
def test_no_module_that_a_pulled_run_names_is_imported(hub, cli, key):
    Path("surprise.py").write_text("open('imported', 'w')")
    files = hub.repositories[REPO] = files_in(RELEASED / "ddpg")
    files["configuration.yaml"] = files["configuration.yaml"].replace(
        b"env: gym:", key + b": gym:surprise:"
    )
    unity_rl.pull(REPO)
    repeat = "train", PULLED / "configuration.yaml"
    for command in ("eval", PULLED), ("train", "--resume", "--run-id", "model"), repeat:
        assert "asks to import the module 'surprise'" in cli(*command)[2]
    assert cli("export", PULLED)[0] == 0
    assert not Path("imported").exists()


def test_a_pulled_configuration_cannot_overwrite_a_run(hub):
    files = hub.repositories[REPO] = files_in(peer.STORED / "nim")
    config = yaml.safe_load(files["configuration.yaml"])
    config["checkpoint_settings"] |= {"force": True, "resume": True}
    files["configuration.yaml"] = yaml.safe_dump(config).encode()
    unity_rl.pull(REPO)
    assert not any(read_config(PULLED / "configuration.yaml").switches)


def test_a_pushed_run_refers_to_no_private_record(hub, scene):
    train(env_args=["--key", "hunter2"])
    (reference,) = yaml.safe_load((RUN / "configuration.yaml").read_text())["env_args"]
    unity_rl.push(RUN, REPO)
    assert holding(reference, files_in(RUN))
    assert not holding(reference, hub.repositories[REPO])


def test_pull_takes_only_data_and_only_into_its_folder(hub, tmp_path):
    names = "../out.json", f"{tmp_path}/out.json", "a\\..\\..\\out.json", "C:out.json", "nul.json"
    names += "torch.py", "Game.x86_64", ".git/hooks/a.json", "Café 1/é #1.onnx"
    hub.repositories[REPO] = dict.fromkeys(names, b"1") | {"configuration.yaml": b"a: !!python/x"}
    assert unity_rl.pull(REPO)["files"] == ["Café 1/é #1.onnx"]
    assert list(files_in(tmp_path)) == ["results/model/Café 1/é #1.onnx"]
    with pytest.raises(InputError, match="cannot be a folder's name"):
        unity_rl.pull(REPO, run_id="..")


def test_pull_never_loses_a_run_or_another_folder(hub):
    hub.repositories[REPO] = files_in(RELEASED / "ddpg")
    earlier = files_in(shutil.copytree(RELEASED / "ppo", PULLED))
    with pytest.raises(InputError, match=r"already exists.*force"):
        unity_rl.pull(REPO)
    with pytest.raises(InputError, match="is not a run"):
        unity_rl.pull(REPO, results_dir=".", run_id="results", force=True)
    with RunFolder(PULLED, True).claim(False), pytest.raises(InputError, match="Another trainer"):
        unity_rl.pull(REPO, force=True)
    hub.failing = "resolve"
    with pytest.raises(RunError, match="error 400"):
        unity_rl.pull(REPO, force=True)
    assert list(Path("results").iterdir()) == [PULLED]
    hub.failing = None
    unity_rl.pull(REPO, force=True)
    assert files_in(Path("results/model-earlier-1")).items() >= earlier.items()
    assert [path.parent.name for path in PULLED.glob("*/*.pt")] == ["Pendulum-v1"] * 2


def test_a_second_push_replaces_the_first_run_and_keeps_other_files(hub):
    unity_rl.push(RELEASED / "ddpg", REPO, private=True)
    hub.repositories[REPO]["replay.mp4"] = b"1"
    files = unity_rl.push(peer.STORED / "nim", REPO)["files"]
    assert hub.repositories[REPO].keys() == {*files, "replay.mp4", ".gitattributes"}
    assert hub.private == {REPO}
    hub.private.clear()
    with pytest.raises(InputError, match="is public, so nothing was pushed"):
        unity_rl.push(RELEASED / "ddpg", REPO, private=True)
    assert len(hub.messages) == 2


@pytest.mark.parametrize(
    ("token", "command", "message"),
    [
        ("", ["push", RELEASED / "ddpg", REPO], "not logged in"),
        (f"{TOKEN}x", ["push", RELEASED / "ddpg", REPO], "refuses your token"),
        (f"{TOKEN} é", ["pull", REPO], "odd character"),
        (TOKEN, ["push", RELEASED / "ddpg", "bob/model"], "your user name"),
        (TOKEN, ["push", RELEASED / "ddpg"], "give one repository"),
        (TOKEN, ["push", "results/none", REPO], "is not a run folder"),
        (TOKEN, ["pull", "ada/../model"], "such as ada/ppo-Huggy"),
        (TOKEN, ["pull", "ada/none"], "has no repository ada/none"),
        ("", ["pull", "ada/none"], "has no repository ada/none"),
    ],
)
def test_a_refusal_says_what_to_do_and_shows_no_token(
    hub, cli, monkeypatch, token, command, message
):
    monkeypatch.setenv("HF_TOKEN", token)
    status, output, errors = cli(*command, "--debug")
    assert (status, message in errors, TOKEN in output + errors) == (2, True, False), errors
    assert not hub.repositories


def test_failures_of_the_hub_the_network_and_the_install_are_explained(hub, cli, monkeypatch):
    hub.failing = "commit"
    status, _, errors = cli("push", RELEASED / "ddpg", REPO, "--debug")
    assert (status, "Cannot serve Bearer ***" in errors, TOKEN in errors) == (1, True, False)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(RunError, match="Cannot reach the Hub"):
            unity_rl.pull(REPO)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match=r"pip install (--python .+ )?.?huggingface_hub"):
        unity_rl.pull(REPO)


def test_a_name_from_a_player_stays_text_in_the_card():
    card = ModelCard(model_card(REPO, {"`` <b>\n---\nlicense: mit": "ppo"}))
    name = "`` <b> --- license: mit"
    assert (card.data.license, card.data.tags[0]) == (None, name)
    assert card.text.count("<b>") == card.text.count(f"``` {name} ```") == 2
