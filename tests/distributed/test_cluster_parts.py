"""The parts of a cluster run that need no Ray."""

import os
import random
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import track, vector_spec

import unity_rl
from unity_rl import InputError
from unity_rl.algorithms.base import Context
from unity_rl.algorithms.registry import ALGORITHMS
from unity_rl.distributed.actor_group import place
from unity_rl.distributed.build_transfer import files_to_ship
from unity_rl.distributed.collector import Renumbering
from unity_rl.distributed.messages import (
    LogPiece,
    LogReader,
    load_weights,
    replicate,
    weights_of,
    write_pieces,
)
from unity_rl.rollout.tracker import Tracker
from unity_rl.rollout.transitions import Transitions
from unity_rl.settings.loading import load_settings
from unity_rl.settings.run import RaySettings


def test_players_are_placed_once_each_within_the_room_of_their_nodes():
    generator = random.Random(0)
    for _ in range(200):
        free = {str(node): generator.randrange(9) for node in range(generator.randint(1, 5))}
        settings = RaySettings(cpus_per_player=0.5, players_per_actor=generator.randint(1, 5))
        players = generator.randint(1, 40)
        if players > 2 * sum(free.values()):
            with pytest.raises(InputError, match="Add nodes, lower --num-envs"):
                place(players, free, settings)
            continue
        placed = place(players, free, settings)
        assert [worker for each in placed for worker in each.workers] == list(range(players))
        assert all(0 < len(each.workers) <= settings.players_per_actor for each in placed)
        for node, cpus in free.items():
            assert sum(len(each.workers) for each in placed if each.node == node) <= 2 * cpus


@pytest.mark.slow
def test_links_survive_the_interleaving_of_actors():
    generator = random.Random(1)
    actors = [(Tracker(vector_spec()), Renumbering()) for _ in range(3)]
    batches, seen = [], 0
    for _ in range(200):
        tracker, numbering = generator.choice(actors)
        parts = []
        for _ in range(generator.randint(1, 3)):
            agents = generator.sample(range(4), generator.randint(1, 4))
            endings = [generator.choice([None] * 5 + ["terminal"]) for _ in agents]
            entries = [(a, seen := seen + 1, 0, e) for a, e in zip(agents, endings, strict=True)]
            parts.append(track(tracker, entries)[0])
        first = sum(map(len, batches))
        batches.append(numbering.renumber(Transitions.concatenate(parts), first))
    whole = Transitions.concatenate(batches)
    assert whole.numbers.tolist() == list(range(len(whole)))
    arrivals = {value: row for row, value in enumerate(whole.next_observations[0][:, 0].tolist())}
    expected = [arrivals.get(value, -1) for value in whole.observations[0][:, 0].tolist()]
    assert whole.previous.tolist() == expected


@pytest.mark.parametrize("name", ["ddpg", "dqn"])
def test_a_replica_follows_the_weights_and_the_noise_with_random_numbers_of_its_own(name):
    spec = vector_spec(3, 2) if name == "ddpg" else vector_spec(3, 0, (4,))
    overrides = {"algorithm.noise.decay": 0.5} if name == "ddpg" else {}
    settings = load_settings(name, overrides).algorithm
    context = Context(spec, torch.device("cpu"), 1000, 0, 0, 0, tape=True)
    algorithm = ALGORITHMS[name](context, settings)
    controller = algorithm.controller()
    first, second = (replicate(controller, [seed], 0.25) for seed in range(2))
    assert (first.warmup.remaining, controller.warmup.remaining) == (250, 1000)
    assert first.noise.random.random() != second.noise.random.random()

    seen = (np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32),)
    forbidden = np.zeros((50, sum(spec.discrete_branches)), bool)
    for _ in range(12):  # until it acts from a tape
        first.policy.act(seen, forbidden, False)
    algorithm.policy.encoder.update_normalizers([seen[0] * 3])
    for parameter in algorithm.policy.parameters():
        parameter.data.normal_(std=0.3)
    algorithm.episodes, algorithm.transitions = 2, 10_000
    algorithm.follow_schedules()
    load_weights(first, weights_of(controller))
    ours, theirs = (each.policy.act(seen, forbidden, False) for each in (controller, first))
    assert (ours.continuous == theirs.continuous).all()
    assert (ours.discrete == theirs.discrete).all()
    level = first.noise.sigma if name == "ddpg" else first.noise.epsilon
    assert level == pytest.approx(0.075 if name == "ddpg" else 0.515)


def test_logs_follow_their_files_and_stay_in_their_folder(tmp_path):
    node, run = tmp_path / "node", tmp_path / "run"
    node.mkdir(), run.mkdir()
    (run / "Player-3.log").symlink_to(tmp_path / "Player-3.log")
    reader = LogReader(node)
    for content in ("one", "one two", "anew", "and longer this time"):
        (node / "Player-3.log").write_text(content)
        write_pieces(run, [*reader.read(), LogPiece("../Player-3.log", 0, b"x")])
        assert (run / "Player-3.log").read_text() == content
    assert not (tmp_path / "Player-3.log").exists()


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install (--python .+ )?ray cloudpickle"):
        unity_rl.train("reacher", ray="local")


def test_a_local_ray_that_would_be_open_to_other_machines_is_not_started(monkeypatch):
    ray = pytest.importorskip("ray")
    from unity_rl.distributed.driver import Driver

    started = []
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: started.append(options))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "10.77.0.1")
    with pytest.raises(InputError, match=r"open to other machines at 10\.77\.0\.1"):
        Driver(print).start(3)
    assert not started


def test_a_local_rays_web_requests_end_on_this_machine(monkeypatch):
    ray = pytest.importorskip("ray")
    import requests

    from unity_rl.distributed.driver import Driver

    monkeypatch.setattr(os, "environ", {"NO_PROXY": "*", "HTTP_PROXY": "http://office.invalid"})
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: None)
    monkeypatch.setattr(Driver, "_report_nodes", lambda self: None)
    driver = Driver(print)
    driver.start(3)
    with driver._dead_end as held:
        host, port = held.getsockname()
        for url in ("http://cloud.invalid", "https://cloud.invalid"):
            proxy = requests.utils.select_proxy(url, requests.utils.get_environ_proxies(url))
            assert proxy == f"http://127.0.0.1:{port}"
        with pytest.raises((ConnectionRefusedError, TimeoutError)):
            socket.create_connection((host, port), 0.2)


@pytest.mark.slow
def test_the_actor_group_imports_no_ray_and_the_driver_no_torch():
    pytest.importorskip("ray")
    code = """
import sys, unity_rl.distributed.actor_group
assert not {"ray", "torch"} & set(sys.modules)
import unity_rl.distributed.driver
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("flag", "source"), [("auto", "RAY_ADDRESS"), ("ray://host:1", "`ray`")])
def test_ray_client_is_refused_by_name(flag, source, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    with pytest.raises(InputError, match=f"{source} is 'ray://.*HOST:PORT"):
        unity_rl.train("reacher", ray=flag)


@pytest.mark.skipif(sys.platform != "linux", reason="it lays out a Linux build")
@pytest.mark.parametrize("program", ["Game.x86_64", "start.sh"])
def test_only_the_build_is_shipped(program, tmp_path, caplog):
    caplog.set_level("INFO", "unity_rl")
    built = {"Game.x86_64", "Game_Data/StreamingAssets/a.json", "UnityPlayer.so", "libdecor-0.so.0"}
    beside = {".env", "notes/taxes.pdf", "Game_BackUpThisFolder/a.cpp", "Game_Data/results/a.pt"}
    for name in {*built, *beside, "start.sh"}:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch(0o755)
    files, name = files_to_ship(program, tmp_path / "Game_Data" / "results")
    assert (name, files) == (program, {each: tmp_path / each for each in built | {program}})
    assert ".env, Game_BackUpThisFolder, notes" in caplog.text


def test_the_editor_is_refused():
    with pytest.raises(InputError, match="cannot serve the Editor"):
        unity_rl.train("sac", env="editor", ray="local")
