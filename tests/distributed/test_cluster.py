"""Training through a real Ray, which runs in network namespaces of its own."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from nodes import ADDRESS, HEAD, SECOND, Node, can_isolate, link, make_head
from shared_files import ROOT
from support import UNITY_RL, logged_scalars, read_summary, wait_until

import unity_rl
from unity_rl.runner.selection import load_latest
from unity_rl.storage.episodes import read_episodes

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
    pytest.mark.skipif(not can_isolate(), reason="needs Linux namespaces and iproute2"),
]
RUN = Path("results/x")
SMALL = {"hidden_sizes": [32], "batch_size": 64, "gamma": 0.1}


def command(address, build, player="", *flags, **config):
    defaults = {"log_interval": 200, "seed": 0, "final_evaluation_seconds": 0}
    Path("x.yaml").write_text(json.dumps(defaults | config))
    words = [*UNITY_RL, "train", "x.yaml", "--env", build, "--ray", address, *flags]
    return [*words, "--env-args", *player.split()]


def latest(tag):
    return [0, *logged_scalars(RUN / "Fake").get(tag, {}).values()][-1]


def goes_on():
    seconds = latest("Time/Seconds")
    wait_until(lambda: latest("Time/Seconds") > seconds + 1)


def logs_with_a_seed():
    return [path for path in RUN.glob("run_logs/*.log") if "seed" in path.read_text()]


@pytest.fixture(scope="module")
def head():
    with make_head() as node:
        node.start_ray(HEAD, cpus=2)
        yield node


@pytest.mark.slow
def test_without_rays_private_api_free_cpus_come_from_its_public_one(head):
    code = f"""
import ray._private.state
from unity_rl.distributed.driver import Driver
del ray._private.state.available_resources_per_node
replies = []
Driver(replies.append).join("{ADDRESS}", None)
((free, own_node),) = replies
assert free == {{own_node: 2}}, free
"""
    head.run(sys.executable, "-c", code)


@pytest.mark.parametrize(
    ("algorithm", "steps"),
    [
        ({"name": "sac", "steps_per_update": 8, "warmup": {"steps": 400}}, 12_000),
        ({"name": "ppo", "rollout_size": 600, "learning_rate": 0.005}, 24_000),
    ],
)
@pytest.mark.extended
def test_it_learns_as_well_as_without_ray(algorithm, steps, head, build):
    config = {"algorithm": SMALL | algorithm, "max_steps": steps, "num_envs": 2}
    ray = {"players_per_actor": 1, "max_staleness": 60}  # a batch is worth 20 updates
    head.run(*command(ADDRESS, build, "--agents 10", ray=ray, **config))
    local = unity_rl.train(config, env=build, env_args=["--agents", "10"], seed=0)
    there, here = (each["behaviors"]["Fake"] for each in (read_summary(RUN), local))
    assert here["mean_return"] > 7.5  # 4 at random
    assert there["mean_return"] == pytest.approx(here["mean_return"], abs=0.5)
    assert there["updates"] == pytest.approx(here["updates"], rel=0.04)
    largest = max(logged_scalars(RUN / "Fake")["Ray/Largest Staleness"].values())
    assert largest == 0 if algorithm["name"] == "ppo" else 0 < largest <= 60 + 4 * 20
    assert not head.processes("fake_player")


@pytest.mark.extended
def test_a_changed_scene_with_a_frozen_behaviour(head, build):
    old = {"algorithm": SMALL | {"name": "ppo"}, "run_id": "old", "max_steps": 20}
    unity_rl.train(old, env=build, env_args=["--observations", "4"])
    config = {
        "initialize_from": "old",
        "max_steps": 600,
        "per_behavior": {"Fake": {"max_steps": 0}},
    }
    config["algorithm"] = {"name": "sac", "batch_size": 16, "warmup": {"steps": 100}}
    head.run(*command(ADDRESS, build, "--observations 6 --late-behavior 3", **config))
    behaviors = read_summary(RUN)["behaviors"]
    assert behaviors["Late"]["updates"] and not behaviors["Fake"]["updates"]
    before, after = (
        checkpoint.algorithm["policy"]["actor.layers.0.weight"]
        for run in (RUN.with_name("old"), RUN)
        for checkpoint in load_latest(run, [run / "Fake"]).values()
    )
    assert after[:, :4].equal(before) and not after[:, 4:].any()


def test_everything_that_a_local_run_has(head, build):
    criteria = {"behavior": "Fake", "measure": "progress", "threshold": 0.3, "require_reset": True}
    config = {
        "num_envs": 3,
        "max_steps": 3000,
        "noise_free_worker": True,
        "ray": {"cpus_per_player": 0.5, "players_per_actor": 2, "batch_exchanges": 4},
        "algorithm": SMALL | {"name": "ddpg", "noise": {"decay": 0.999}, "warmup": {"steps": 90}},
        "environment_parameters": {
            "x": {"curriculum": [{"value": 1, "completion_criteria": criteria}, {"value": 2}]}
        },
    }
    player = "--statistics --fail exit --at 30 --worker 2 --launches 1 --sleep 0.01"
    output = head.run(*command(ADDRESS, build, player, **config))
    assert "Player 2 exited with code 3" in output
    summary = read_summary(RUN)
    scores = summary["behaviors"]["Fake"]
    assert (summary["restarts"], latest("Environment/Lesson Number/x")) == (1, 1)
    assert scores["noise_free_return"] > 5  # 6 when idle, and 4 at random
    assert latest("Policy/Noise") < 0.3 * 0.999 ** scores["episodes"]
    assert latest("Latest") > 0
    assert "the last words" in (RUN / "run_logs/Player-2-failed.log").read_text()
    for worker in range(2):
        log = (RUN / f"run_logs/Player-{worker}.log").read_text()
        assert re.findall(r"seed \d+|reset", log) == [f"seed {worker}", "reset", "reset"]

    code = f"""
import unity_rl, uuid
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
channel = RawBytesChannel(uuid.UUID(int=1))
channel.send_raw_data(b"hi")
options = dict(resume=True, max_steps=3500, env_args=["--echo"], side_channels=[channel])
unity_rl.train("x.yaml", ray="{ADDRESS}", **options)
assert channel.get_and_clear_received_messages() == [b"hi"] * 3
"""
    head.run(sys.executable, "-c", code)
    assert read_summary(RUN)["behaviors"]["Fake"]["updates"] > scores["updates"] + 40
    rows = read_episodes(RUN / "Fake")
    exploring = [row for row in rows if not row.noise_free]
    assert len(exploring) == read_summary(RUN)["behaviors"]["Fake"]["episodes"]
    agents = [{row.agent for row in rows if row.worker == worker} for worker in range(3)]
    assert agents[0] == agents[1] == agents[2]  # though player 2 was relaunched
    assert rows[-1].completed > 0


@pytest.mark.extended
def test_a_camera_build_that_crashes_headless_gets_graphics(head, build, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":77")
    config = {"max_steps": 40, "max_restarts": 0, "float_image_order": "hwc", "num_envs": 2}
    config |= {"algorithm": SMALL, "ray": {"players_per_actor": 1}}
    player = "--camera --only-headless --fail exit --grid chw --package-version 4.0.1"
    output = head.run(*command(ADDRESS, build, player, **config))
    assert (read_summary(RUN)["status"], read_summary(RUN)["restarts"]) == ("finished", 0)
    assert output.count("'Grid' are SCRAMBLED") == 1


@pytest.mark.extended
def test_self_play_with_memory_and_groups_with_a_signal(head):
    small = {"hidden_sizes": [8], "batch_size": 32}
    memory = {"memory": {"size": 4, "sequence_length": 4}}
    own = {
        "First": {"algorithm": small | memory | {"name": "ppo", "rollout_size": 128}},
        "Second": {"algorithm": small | memory | {"name": "sac", "warmup": {"steps": 50}}},
    }
    shared = {"num_envs": 2, "ray": {"players_per_actor": 1, "batch_exchanges": 4}}
    config = {"per_behavior": own, "max_steps": 600, "self_play": {"save_steps": 50}}
    output = head.run(*command(ADDRESS, "standin:nim", "--asymmetric --areas 8", **shared | config))
    assert re.findall(r"team (\d) learns now", output)[:3] == ["1", "0", "1"]
    for result in read_summary(RUN)["behaviors"].values():
        assert result["steps"] >= 600
        assert result["updates"] > 0
        assert result["elo"] != 1200

    # Elo moves only after the first swap to an earlier policy.
    config = {"algorithm": {"name": "auto"}, "max_steps": 8000, "seed": 0}
    head.run(*command(ADDRESS, "standin:nim", "--areas 8", "--force", **shared | config))
    assert read_summary(RUN)["behaviors"]["Nim"]["elo"] != 1200

    poca = small | {"name": "poca", "rollout_size": 256, "attention_size": 8, "rnd": {}}
    config = {"algorithm": poca, "max_steps": 900, "num_envs": 2}
    head.run(*command(ADDRESS, "standin:gate", "--areas 4", "--force", **config))
    assert "mean_group_return" in read_summary(RUN)["behaviors"]["Gate"]
    assert logged_scalars(RUN / "Gate").keys() >= {"Policy/Rnd Reward", "Losses/Baseline Loss"}


@pytest.mark.extended
def test_a_lost_actor_is_replaced_and_a_stop_ends_frozen_players_promptly(head, build):
    config = {"num_envs": 2, "algorithm": SMALL, "ray": {"players_per_actor": 1}}
    trainer = head.start(*command(ADDRESS, build, "--sleep 0.01 --child", **config))
    goes_on()
    before = head.processes("fake_player")
    before[0].parent().kill()
    wait_until(lambda: set(head.processes("fake_player")) - set(before))
    wait_until(lambda: len(logs_with_a_seed()) == 3)
    goes_on()
    for player in head.processes("fake_player"):
        player.suspend()
    trainer.children()[0].send_signal(signal.SIGTERM)
    output = trainer.communicate(timeout=30)[0]
    assert (trainer.returncode, read_summary(RUN)["restarts"]) == (0, 1), output
    assert "SIGTERM received" not in output  # which Ray would print, with a stack dump
    wait_until(lambda: not head.processes("fake_player") + head.processes("sleep(600)"), 10)
    wait_until(lambda: not list(head.temporary.glob("unity-rl-*")), 10)


@pytest.mark.parametrize(
    ("address", "players", "status", "message"),
    [
        (ADDRESS, 64, 2, "64 players need 64 CPUs, and the cluster has"),
        (f"{HEAD}:1", 1, 1, "Cannot reach a Ray cluster"),
        ("nowhere", 1, 2, "HOST:PORT"),
    ],
)
def test_what_cannot_work_is_refused_before_there_is_a_run(
    address, players, status, message, head, build
):
    assert message in head.run(*command(address, build, num_envs=players), status=status)
    assert not RUN.exists()


def test_a_local_ray_keeps_to_this_machine_and_leaves_nothing(build, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:10001")
    monkeypatch.setenv("no_proxy", "office.invalid")
    monkeypatch.delenv("http_proxy", raising=False)
    # Ray knows 'uv run' by the command line of an ancestor.
    Path("uv").symlink_to(sys.executable)
    Path("run").write_text("import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))")
    with make_head() as machine:
        words = command("local", build, num_envs=3, algorithm=SMALL)
        trainer = machine.start("./uv", "run", *words)
        wait_until(lambda: latest("Time/Seconds"), 120)
        listening = machine.run("ss", "--listening", "--tcp", "--numeric", "--no-header")
        hosts = {line.split()[3].rpartition(":")[0] for line in listening.splitlines()}
        assert hosts <= {"127.0.0.1", "[::1]", "[::ffff:127.0.0.1]"}
        assert not list(machine.temporary.rglob("_ray_pkg_*"))  # an uploaded working folder
        variables = machine.processes("fake_player")[0].environ()  # the user's, and not Ray's
        assert variables["no_proxy"].startswith("office.invalid")
        assert "http_proxy" not in variables
        trainer.children()[0].children()[0].send_signal(signal.SIGTERM)
        output = trainer.communicate(timeout=60)[0]
        assert (trainer.returncode, read_summary(RUN)["status"]) == (0, "stopped"), output
        wait_until(lambda: not machine.processes("raylet") + machine.processes("fake_player"), 10)


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_uses_no_address_but_loopback(build, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")
    calls = "--trace=bind,connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--output=trace", calls]
    with make_head() as machine:
        machine.run(*strace, *command("local", build, algorithm=SMALL, max_steps=100))
    address = r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.+?)"'
    used = set(re.findall(address, Path("trace").read_text()))
    assert used - {"::1", "::ffff:127.0.0.1"} == {"127.0.0.1"}


@pytest.mark.extended
@pytest.mark.parametrize(
    "victim", ["raylet/raylet", "gcs/gcs_server", "unity_rl.distributed.driver"]
)
def test_when_ray_dies_the_run_saves_and_says_so(victim, build, monkeypatch):
    monkeypatch.setenv("RAY_gcs_rpc_server_reconnect_timeout_s", "10")
    with make_head() as machine:
        trainer = machine.start(*command("local", build, algorithm=SMALL))
        wait_until(lambda: latest("Time/Seconds"), 120)
        for process in machine.processes(victim):
            process.kill()
        output = trainer.communicate(timeout=150)[0]
        assert (trainer.returncode, read_summary(RUN)["status"]) == (1, "failed"), output
        assert "The connection to Ray is lost" in output
        assert "Traceback" not in output
        steps = read_summary(RUN)["behaviors"]["Fake"]["steps"]
        assert list(RUN.glob(f"Fake/checkpoint-{steps}[._]*pt"))
        wait_until(lambda: not machine.processes("fake_player"), 30)
        wait_until(lambda: not machine.processes("dashboard/dashboard.py"), 30)


@pytest.mark.extended
@pytest.mark.parametrize("reach", ["group", "everything", "killed"])
def test_a_signal_to_many_processes_saves_and_a_kill_leaves_nothing(reach, build):
    with make_head() as machine:
        trainer = machine.start("setsid", "--wait", *command("local", build, algorithm=SMALL))
        wait_until(lambda: latest("Time/Seconds"), 120)
        (own,) = (each for each in trainer.children(True) if each.cmdline()[:3] == UNITY_RL)
        others = own.children(recursive=True) * (reach == "everything")
        os.killpg(own.pid, signal.SIGKILL if reach == "killed" else signal.SIGTERM)
        for process in others:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        output = trainer.communicate(timeout=90)[0]
        if reach != "killed":
            assert (trainer.returncode, read_summary(RUN)["status"]) == (0, "stopped"), output
            assert list(RUN.glob("Fake/checkpoint-*.pt"))
        wait_until(lambda: not machine.processes("raylet") + machine.processes("fake_player"), 30)
        wait_until(lambda: not machine.processes("dashboard/dashboard.py"), 30)


@pytest.mark.extended
def test_a_program_that_has_started_ray_keeps_it(build):
    code = f"""
import ray, unity_rl
ray.init("local", num_cpus=1, include_dashboard=False)
unity_rl.train("sac", env={str(build)!r}, max_steps=100, ray="auto", run_id="x",
               overrides={{"final_evaluation_seconds": 0}})
assert ray.get(ray.put(1)) == 1
"""
    with make_head() as machine:
        machine.run(sys.executable, "-c", code)
    assert (RUN / "run_logs/Player-0.log").read_text().startswith("seed")


@pytest.fixture
def lost_nodes_noticed(head):
    """A cluster counts a lost node for some seconds, and would put the next test's actors there."""
    yield
    code = f"""
import time, ray
ray.init("{ADDRESS}")
while sum(node["Alive"] for node in ray.nodes()) > 1:
    time.sleep(0.2)
"""
    head.run(sys.executable, "-c", code)


@pytest.mark.extended
@pytest.mark.usefixtures("lost_nodes_noticed")
def test_a_lost_node_is_replaced_and_the_run_finishes(head, build):
    def join(name, address):
        node = Node(beside=head)
        link(head, node, name)
        node.give_address("eth0", address)
        node.run("mount", "-t", "tmpfs", "none", build.parent)  # it has no copy of the build
        node.start_ray(address, cpus=2)
        return node

    pause = Path("pause").absolute()  # while it exists the players are slow, so the run lasts
    pause.touch()
    config = {"num_envs": 4, "max_steps": 20_000, "log_interval": 40}
    config["algorithm"] = SMALL | {"name": "ppo", "rollout_size": 128}
    with join("first", SECOND) as second:
        refusal = head.run(*command(ADDRESS, build, **config), status=2)
        assert re.search(rf"(?s)node {SECOND}: Found no Unity build.*ray.ship_build=true", refusal)
        flags = "--set", "ray.ship_build=true", "--force"
        trainer = head.start(*command(ADDRESS, build, f"--slow-while {pause}", *flags, **config))
        goes_on()
        assert len(second.processes("fake_player")) == 2
    goes_on()
    with join("second", "10.77.0.3") as third:
        wait_until(lambda: len(third.processes("fake_player")) == 2)
        pause.unlink()
        output = trainer.communicate(timeout=100)[0]
        assert trainer.returncode == 0, output
        for node in (head, third):
            assert not node.processes("fake_player")
            assert not list(node.temporary.glob("unity-rl-build-*"))
    assert (read_summary(RUN)["status"], read_summary(RUN)["restarts"]) == ("finished", 2)


@pytest.mark.extended
def test_a_fixed_opponent_plays_in_the_actors(head):
    model = ROOT / "tests" / "stored" / "mlagents" / "nim" / "Nim.onnx"
    self_play = {"fixed_opponents": [str(model)], "fixed_opponent_ratio": 1, "swap_steps": 50}
    algorithm = {"name": "ppo", "hidden_sizes": [8], "rollout_size": 256, "learning_rate": 1e-9}
    head.run(
        *command(ADDRESS, "standin:nim", self_play=self_play, algorithm=algorithm, max_steps=4000)
    )
    # An untrained policy would draw level with its own snapshots.
    assert read_summary(RUN)["behaviors"]["Nim"]["elo"] < 1150


@pytest.mark.extended
@pytest.mark.usefixtures("lost_nodes_noticed")
def test_tune_runs_trials_on_a_node_that_has_no_copy_of_the_build(head, build):
    config = {"algorithm": SMALL | {"name": "ppo", "rollout_size": 128}, "max_steps": 2000}
    Path("x.yaml").write_text(json.dumps(config | {"ray": {"ship_build": True}}))
    flags = "--ray", ADDRESS, "--budget", "1s", "--search", "algorithm.gamma=0.1,0.5"
    with Node(beside=head) as second:
        link(head, second, "tuning")
        second.give_address("eth0", "10.77.0.4")
        second.run("mount", "-t", "tmpfs", "none", build.parent)
        second.start_ray("10.77.0.4", cpus=2)
        search = head.start(*UNITY_RL, "tune", "x.yaml", "--env", build, *flags)
        wait_until(lambda: second.processes("fake_player"), 120)
        output = search.communicate(timeout=200)[0]
        assert search.returncode == 0 and "2 run at once" in output, output
        assert not second.processes("unity_rl.cli.trial")
    state = json.loads(Path("results/x-tuning/tuning.json").read_text())
    assert [each["state"] for each in state["trials"]] == ["complete"] * 2
    assert all(each["score"] for each in state["checks"])
