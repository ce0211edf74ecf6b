"""Whole runs with memory, groups, signals and recordings: starting, resuming and refusing."""

import copy
import json
import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import unity_rl
from unity_rl import InputError
from unity_rl.envs import maze
from unity_rl.envs.game import Agent, Entry, Sensor, Side
from unity_rl.envs.recorder import record
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.storage.ranking import ranked

RUN = Path("results/x")
SMALL = {"hidden_sizes": [8], "batch_size": 32}
PPO = SMALL | {"name": "ppo", "rollout_size": 256, "actor_epochs": 1, "critic_epochs": 1}
SAC = SMALL | {"name": "sac", "warmup": {"steps": 100}, "steps_per_update": 32}
MEMORY = {"memory": {"size": 4, "sequence_length": 4}}
SIGNAL = {"hidden_sizes": [4]}
PARTS = {
    "curiosity": SIGNAL,
    "rnd": SIGNAL,
    "gail": SIGNAL | {"path": "maze.demo"},
    "cloning": {"path": "maze.demo", "initial_updates": 2},
}
FILLED = {"replay_recording": {"path": "maze.demo"}, "warmup": {"steps": 100, "table": "maze.demo"}}


@pytest.fixture
def demo():
    path = Path("maze.demo")
    path.write_bytes(record(maze.maze(np.random.default_rng(0)), maze.expert, episodes=2))
    return path


@pytest.fixture
def started(monkeypatch):
    """Each trainer's state as it meets its first experience."""
    states, learn = {}, BehaviorTrainer.learn

    def noting(self, experience):
        if self not in states:
            state = self.algorithm.state_dict(), self.algorithm.experience_state()
            states[self] = copy.deepcopy(state)
        learn(self, experience)

    monkeypatch.setattr(BehaviorTrainer, "learn", noting)
    return lambda: list(states.values())[-1]


def config(game, algorithm):
    return {"env": f"standin:{game}", "algorithm": algorithm, "run_id": "x", "seed": 0}


def train(game, algorithm, max_steps=400, **arguments):
    summary = unity_rl.train(config(game, algorithm), max_steps=max_steps, **arguments)
    (result,) = summary["behaviors"].values()
    return result


def latest_path(run=RUN):
    (folder,) = {path.parent for path in run.glob("*/*.pt")}
    return ranked(folder)[-1]


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, str):
        assert first == second
    else:
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "algorithm"),
    [
        ("maze", PPO | MEMORY | PARTS),
        ("maze", SAC | MEMORY | PARTS | FILLED),
        ("gate", PPO | MEMORY | {"name": "poca", "attention_size": 8, "rnd": SIGNAL}),
    ],
    ids=["ppo", "sac", "poca"],
)
def test_every_part_resumes_whole_and_lends_its_policy(game, algorithm, demo, started, caplog):
    train(game, algorithm)
    before = load_checkpoint(latest_path())
    assert before.experience
    after = train(game, algorithm, 800, resume=True)
    state, experience = started()
    assert_same(state, before.algorithm)
    if algorithm["name"] == "sac":
        assert experience["rows"] == before.experience["rows"]
    else:
        assert_same(experience["observations"], before.experience["observations"])
    assert after["updates"] > before.algorithm["updates"]
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]

    plain = {key: each for key, each in algorithm.items() if key not in PARTS | FILLED}
    train(game, plain, 1, run_id="new", initialize_from="x")
    assert_same(started()[0]["policy"], load_checkpoint(latest_path()).algorithm["policy"])

    demo.unlink()  # playing needs no recording
    train(game, algorithm, 50, resume=True, inference=True)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [PPO, SAC], ids=["ppo", "sac"])
def test_signals_and_cloning_can_be_added_and_removed_on_resuming(algorithm, demo, caplog):
    updates = train("maze", algorithm, 300)["updates"]
    for steps, parts in [(600, PARTS), (900, {"rnd": {"hidden_sizes": [5]}})]:
        caplog.clear()
        train("maze", algorithm | parts, steps, resume=True)
        state = load_checkpoint(latest_path()).algorithm
        assert state["signals"].keys() == parts.keys() - {"cloning"}
        assert ("cloning" in state) == ("cloning" in parts)
        assert "without the reward signal 'rnd'" in caplog.text
        assert state["updates"] > updates
        updates = state["updates"]
    with pytest.raises(InputError, match=r"algorithm\.memory\.size unset, and this run has 4"):
        train("maze", algorithm | MEMORY, 1000, resume=True)


@pytest.mark.slow
def test_weights_go_on_reading_a_sensor_in_the_role_that_it_had(caplog):
    train("crowd", PPO | {"entity_encoder": "flat"}, 300)
    contents = torch.load(latest_path(), weights_only=True)
    for sensor in contents["spec"]["sensors"]:
        sensor["role"] = "plain"
    torch.save(contents, latest_path())

    assert train("crowd", PPO, 600, resume=True)["updates"] > contents["algorithm"]["updates"]
    assert "'BufferSensor' has the role 'entities'" in caplog.text
    for played in (RUN, RUN / "Crowd.onnx"):
        assert unity_rl.evaluate(played, episodes=2)["behaviors"]["Crowd"]["episodes"] == 2


@pytest.mark.slow
def test_a_groups_return_is_reported_apart_from_its_members(cli):
    result = train("gate", PPO | {"name": "poca", "attention_size": 8}, 2200)
    assert -0.1 <= result["mean_return"] < 0 <= result["mean_group_return"] <= 1
    stored = load_checkpoint(latest_path())
    assert 0 < len(stored.group_returns) < len(stored.recent_returns)  # keepers left early
    status, output, _ = cli("eval", RUN, "--episodes", 96)
    assert status == 0
    assert "mean group return" in output


@pytest.mark.parametrize("part", ["gail", "cloning", "replay_recording"])
@pytest.mark.parametrize("damage", ["missing", "cut", "junk"])
def test_a_bad_recording_is_refused_before_there_is_a_run(part, damage, demo, cli):
    if damage == "missing":
        demo.unlink()
    else:
        demo.write_bytes(demo.read_bytes()[:500] if damage == "cut" else b"not a recording" * 9)
    Path("x.yaml").write_text(json.dumps(config("maze", SAC | {part: {"path": demo.name}})))
    status, _, errors = cli("train", "x.yaml")
    assert (status, RUN.exists()) == (2, False)
    assert demo.name in errors


@pytest.mark.parametrize("part", ["gail", "cloning"])
@pytest.mark.parametrize(
    ("size", "choices", "recorded"),
    [(8, 6, "8 values"), (10, 1, "1 choice")],
)
def test_a_recording_of_another_shape_is_refused_with_both(part, size, choices, recorded, build):
    agent = Agent(Side("Fake?team=0", (Sensor("Vector", (size,)),), choices))

    def episode():
        yield [Entry(agent, [[0] * size])]
        return [Entry(agent, [[0] * size], done=True)]

    Path("other.demo").write_bytes(record(episode, lambda _: 0, episodes=3))
    player = ["--observations", "10", "--actions", "0", "--branches", "6"]
    with pytest.raises(InputError, match=rf"other\.demo .*{recorded}.* has .*10 values.*6 choices"):
        train("", PPO | {part: {"path": "other.demo"}}, env=build, env_args=player)
    assert not list(RUN.glob("*/*.pt"))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "dqn"} | MEMORY, r"memory.*(sac|ppo)"),
        ({"name": "sac", "prioritized_replay": {"enabled": True}} | MEMORY, "prioritized_replay"),
        ({"name": "dqn", "cloning": {"path": "maze.demo"}}, "cannot learn by cloning"),
        ({"name": "ppo", "replay_recording": {"path": "maze.demo"}}, "replay_recording.*sac"),
        ({"name": "ppo", "batch_size": 2} | MEMORY, "at most batch_size"),
    ],
)
def test_parts_that_do_not_go_together_are_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        train("maze", algorithm)
    assert not RUN.exists()
