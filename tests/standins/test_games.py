"""The stand-in games: their rules, and their player."""

import subprocess
import sys

import numpy as np
import pytest

import unity_rl
from unity_rl.envs import gate, maze, nim, recall


def play(area, choose):
    """Every entry of one episode."""
    episode = area()
    entries = seen = next(episode)
    while True:
        try:
            entries = episode.send([choose(entry) for entry in entries if not entry.done])
        except StopIteration as end:
            return seen + end.value
        seen = seen + entries


def test_recall_shows_its_sign_once_and_pays_for_that_door():
    area = recall.recall(np.random.default_rng(0))
    for _ in range(20):
        first, *rest, last = play(area, lambda entry: 2)
        assert not any(any(entry.observations[0][: recall.DOORS]) for entry in rest)
        assert last.reward == first.observations[0][2]


def test_the_keeper_leaves_unpaid_before_its_group_is_paid():
    area = gate.gate(np.random.default_rng(0))
    entries = play(area, lambda entry: 1 + int(entry.observations[0][3]))
    endings = [(entry.reward, entry.group_reward) for entry in entries if entry.done]
    assert endings == [(gate.PRICE, 0), (0, 1), (0, 1)]


def test_a_shut_gate_keeps_the_runners_in():
    def choose(entry):
        is_keeper, _, _, target = entry.observations[0]
        return 1 if is_keeper else 1 + int(target)

    entries = play(gate.gate(np.random.default_rng(0)), choose)
    assert [entry.truncated for entry in entries if entry.done] == [True] * 3
    assert not any(entry.group_reward for entry in entries)


@pytest.mark.parametrize(("choose", "reward"), [(lambda pile: pile % 4 - 1, 1), (lambda _: 0, -1)])
def test_only_flawless_nim_beats_the_perfect_opponent(choose, reward):
    area = nim.nim(np.random.default_rng(0), "perfect")
    games = [play(area, lambda entry: choose(entry.observations[0].index(1))) for _ in range(5)]
    assert [entries[-1].reward for entries in games] == [reward] * 5


def test_the_expert_walks_every_cell_of_the_maze_and_chance_does_not():
    random = np.random.default_rng(0)
    area = maze.maze(random)
    entries = play(area, maze.expert)
    assert (len(entries), entries[-1].reward) == (maze.WIDTH * maze.HEIGHT, 1)
    assert all(play(area, lambda _: random.integers(4))[-1].truncated for _ in range(50))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "roles"), [("crowd", ["entities"]), ("switch", ["plain", "goal"])]
)
def test_sensors_arrive_with_their_roles(name, roles):
    (behavior,) = unity_rl.inspect(f"standin:{name}", env_args=["--areas", "2"])[
        "behaviors"
    ].values()
    assert [sensor["role"] for sensor in behavior["sensors"]] == roles


@pytest.mark.slow
def test_a_game_refuses_to_have_no_areas():
    command = [sys.executable, "-m", "unity_rl.envs.nim", "--mlagents-port", "1", "--areas", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "must be at least 1" in result.stderr) == (2, True)
