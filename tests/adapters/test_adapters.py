"""A build behind Gymnasium, PettingZoo, Stable-Baselines3 and the pool."""

import ast
import contextlib
import inspect
import logging
import re
import subprocess
import sys
import uuid
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import (
    FlattenObservation,
    NormalizeObservation,
    RecordEpisodeStatistics,
)
from mlagents_envs.side_channel.raw_bytes_channel import RawBytesChannel
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import parallel_to_aec
from probes import Probe
from shared_files import ROOT
from stable_baselines3 import PPO
from support import make_steps

from unity_rl import InputError, RunError
from unity_rl.adapters import (
    Pool,
    UnityEnv,
    UnityEnvironment,
    UnityParallelEnv,
    UnityVecEnv,
    UnityVectorEnv,
    brains,
    lockstep,
)
from unity_rl.adapters.lockstep import AgentSlots
from unity_rl.cli.main import COMMANDS
from unity_rl.errors import WITHOUT_RESUME, with_arguments
from unity_rl.pools.unity import UnityPool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # the checkers' advice on style


@pytest.fixture
def make(build):
    made = []

    def make(kind, options="", **arguments):
        made.append(kind(build, env_args=options.split(), **{"seed": 0} | arguments))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.mark.slow
def test_gymnasiums_own_check(make):
    check_env(make(UnityEnv, "--agents 1"), skip_render_check=True)


@pytest.mark.slow
@pytest.mark.parametrize("as_bytes", [True, False])
def test_camera_observations_lie_in_their_space(as_bytes, make):
    env = make(UnityEnv, "--agents 1 --camera --corner --episode-length 2", uint8_images=as_bytes)
    seen = [env.reset()[0], *(env.step(env.action_space.sample())[0] for _ in range(2))]
    for observation in seen:
        image = observation["image_0"]
        assert observation in env.observation_space
        assert image.dtype == (np.uint8 if as_bytes else np.float32)
        assert (image.min(), image.max()) == (0, 255 if as_bytes else 1)


@pytest.mark.slow
def test_a_single_agent_goes_on_into_the_episode_that_unity_began(make):
    env = make(UnityEnv, "--agents 1 --lengths 2")
    for _ in range(3):
        observation, _ = env.reset()
        for step in range(2):
            observation, reward, terminated, truncated, _ = env.step([observation[0], 0])
            assert (reward, terminated, truncated) == (pytest.approx(1), step == 1, False)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--new-ids"])
def test_each_slot_follows_one_agent_across_workers(options, make):
    env = make(UnityVectorEnv, f"--agents 2 --lengths 2 3 {options}", num_envs=2)
    counted = RecordEpisodeStatistics(env)
    observations, _ = counted.reset()
    assert len(np.unique(observations[:, 0])) == env.num_envs == 4
    for step in range(1, 13):
        offsets = np.arange(4) / 20
        actions = np.stack([observations[:, 0] + offsets, offsets], axis=1)
        observations, rewards, terminated, truncated, infos = counted.step(actions)
        assert observations in env.observation_space
        np.testing.assert_allclose(rewards, 1 - offsets, atol=1e-6)
        assert terminated.tolist() == [step % 2 == 0, step % 3 == 0] * 2
        assert not truncated.any()
        for slot in np.flatnonzero(terminated):
            length = 2 + slot % 2  # Gymnasium 1.3 left out each later episode's first step
            assert infos["episode"]["l"][slot] == length
            assert infos["episode"]["r"][slot] == pytest.approx(length * (1 - offsets[slot]))
            assert infos["_final_obs"][slot]
            assert infos["final_obs"][slot] in env.single_observation_space
            assert infos["final_obs"][slot][0] != observations[slot, 0]


@pytest.mark.slow
def test_endings_between_decisions_arrive_with_the_next_step():
    env = UnityVectorEnv("standin:3dball", num_envs=2, seed=0)
    env.reset()
    falls = 0
    for _ in range(40):
        observations, rewards, terminated, _, infos = env.step(np.ones((24, 2)))
        np.testing.assert_allclose(rewards, np.where(terminated, -1, 0.1))
        for slot in np.flatnonzero(terminated):
            falls += 1
            assert infos["final_obs"][slot][3] < 3.5 < observations[slot, 3]  # the ball's height
    env.close()
    assert falls >= 24


@pytest.mark.slow
def test_masks_and_hybrid_actions(make):
    env = make(UnityVectorEnv, "--branches 3 4 --masks")
    _, infos = env.reset()
    for _ in range(15):  # the player fails on a forbidden action
        masks = infos["action_mask"]
        discrete = np.stack([masks[:, :3].argmax(1), masks[:, 3:].argmax(1)], axis=1)
        *_, infos = env.step({"continuous": np.zeros((4, 2)), "discrete": discrete})
        assert 0 < infos["action_mask"].mean() <= 1


@pytest.fixture
def counting():
    """It counts from 0 to 3, pays 1 plus the action, and forbids the action (count + 1) % 3."""

    def rule(state, action):
        assert action != (state + 1) % 3
        return state + 1, 1.0 + action, False, state == 2

    def info(state):
        return {"action_mask": np.arange(3) != (state + 1) % 3 if state < 3 else [1, 0, 0]}

    space = gymnasium.spaces.Discrete(3)
    gymnasium.register("Counting-v0", lambda: Probe(rule, action_space=space, info=info))
    yield "Counting-v0"
    del gymnasium.registry["Counting-v0"]


def test_next_step_resets_are_gymnasiums_own_when_each_player_has_one_agent(counting):
    ours = UnityVectorEnv(f"gym:{counting}", num_envs=2, autoreset_mode=AutoresetMode.NEXT_STEP)
    envs = [NormalizeObservation(each) for each in (ours, gymnasium.make_vec(counting, 2))]
    for steps in (3, 9):  # the second reset comes just after an ending
        own, theirs = (env.reset() for env in envs)
        for _ in range(steps):
            actions = 2 - own[-1]["action_mask"][:, ::-1].argmax(axis=1)
            own, theirs = (env.step(actions) for env in envs)
            np.testing.assert_allclose(np.hstack(own[0]), np.hstack(theirs[0]))
            np.testing.assert_equal(own[1:4], theirs[1:4])
        assert own[-1]["action_mask"].tolist() == [[1, 0, 0] if steps == 3 else [1, 1, 0]] * 2


@pytest.mark.slow
def test_next_step_resets_keep_the_returns_of_agents_that_share_a_player(make):
    options = "--agents 3 --lengths 3 5 1 --reward 1 --camera"
    env = make(UnityVectorEnv, options, autoreset_mode="NextStep")
    env = RecordEpisodeStatistics(NormalizeObservation(FlattenObservation(env)))
    env.reset()
    rewards, returns = [], [[], [], []]
    for _ in range(10):
        observations, reward, terminated, _, infos = env.step(np.zeros((3, 2)))
        assert observations.shape == (3, 3 * 84 * 84 + 3)
        rewards.append(reward[0])
        for slot in np.flatnonzero(terminated):
            returns[slot].append(infos["episode"]["r"][slot])
    assert rewards == [1, 1, 1, 0, 2, 1, 0, 2, 1, 0]
    assert returns == [[3, 3, 3], [5, 5], [1] * 5]


@pytest.mark.slow
def test_max_episode_steps_truncates_a_longer_episode(make):
    env = make(UnityVectorEnv, "--agents 2 --lengths 3 7", overrides={"max_episode_steps": 3})
    env.reset()
    terminated, truncated = np.stack([env.step(np.zeros((2, 2)))[2:4] for _ in range(10)], axis=2)
    assert [list(np.flatnonzero(each) + 1) for each in terminated] == [[3, 6, 9], [7]]
    assert [list(np.flatnonzero(each) + 1) for each in truncated] == [[], [3, 6, 10]]


def test_resets_cannot_be_left_to_the_caller():
    with pytest.raises(InputError, match="not 'Disabled'"):
        UnityVectorEnv("standin:3dball", autoreset_mode=AutoresetMode.DISABLED)


def test_a_masked_action_becomes_the_first_allowed_one(counting, caplog):
    env = UnityEnv(f"gym:{counting}")
    env.reset()
    steps = [env.step(action) for action in (2, 2, 0)]  # the last two are masked
    assert [step[1] - 1 for step in steps] == [2, 0, 1]
    assert caplog.text.count("its mask forbids") == 1
    assert steps[-1][-1]["action_mask"].tolist() == [1, 0, 0]  # not the next episode's


@pytest.mark.slow
@pytest.mark.parametrize("kind", [UnityVecEnv, UnityParallelEnv, Pool, UnityEnvironment])
def test_a_masked_action_never_reaches_the_player(kind, make, caplog):
    options = "--actions 0 --branches 2 3 --masks"  # the player fails on a masked action
    env = make(kind, options, overrides={"max_restarts": 0})
    env.reset()
    actions = np.ones((4, 2), int)
    for _ in range(8):
        if kind is Pool:
            env.recv()
            env.send({"Fake": actions})
        else:
            env.step(dict.fromkeys(env.agents, (1, 1)) if kind is UnityParallelEnv else actions)
    assert caplog.text.count("its mask forbids") == 1
    assert actions.all()  # the caller's array is its own


def test_the_brain_interface_sums_an_agents_rewards_up_to_its_ending(make, monkeypatch):
    env = make(UnityEnvironment, "--observations 1")
    entries = [
        *[(1, 0, 1.0, None), (1, 0, 2.0, None)],
        *[(2, 0, 1.0, None), (2, 0, 2.0, "terminal"), (2, 0, 4.0, None), (2, 5, 8.0, None)],
    ]
    monkeypatch.setattr(UnityPool, "recv", lambda _: {"Fake": make_steps(entries)})
    info = env.step()["Fake"]
    assert (info.agents, info.rewards, info.local_done) == ([1, 2], [3, 3], [False, True])
    assert info.vector_observations.tolist() == [[0], [5]]


@pytest.mark.slow
def test_the_documented_stable_baselines3_example_logs_returns(counting, capsys):
    page = (ROOT / "docs" / "adapters.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(code.replace("Builds/3DBall", f"gym:{counting}").replace("500_000", "256"), {})
    log = capsys.readouterr().out
    assert re.search(r"ep_len_mean +\| 3 ", log)
    assert 4 <= float(re.search(r"ep_rew_mean +\| (\S+)", log)[1]) <= 8  # the worst and best


@pytest.mark.slow
def test_a_seed_repeats_its_episodes(make):
    env = make(UnityVectorEnv)
    first, other, again = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert (first == again).all()
    assert (first != other).all()


@pytest.mark.slow
def test_a_crashed_players_episodes_are_truncated(make):
    env = make(UnityVectorEnv, "--fail exit --at 4 --worker 1 --launches 1", num_envs=2)
    env.reset()
    cut = [env.step(np.zeros((8, 2)))[3].tolist() for _ in range(4)]
    assert cut == [[False] * 8] * 2 + [[False] * 4 + [True] * 4, [False] * 8]


@pytest.mark.slow
def test_the_wait_for_a_frozen_player_is_not_held_against_its_agents(make, monkeypatch):
    env = make(UnityVectorEnv, "--fail exit --at 2 --launches 1")
    env.reset()
    receive, clock = AgentSlots.receive, SimpleNamespace(monotonic=lambda: 0)

    def relaunch_slowly(player):
        is_over = receive(player)
        if player.pool.restarts:  # and its agents do not decide in its first message
            clock.monotonic = lambda: 1000
            monkeypatch.setattr(AgentSlots, "receive", lambda _: True)
            return False
        return is_over

    monkeypatch.setattr(lockstep, "time", clock)
    monkeypatch.setattr(AgentSlots, "receive", relaunch_slowly)
    assert any(env.step(np.zeros((4, 2)))[3].all() for _ in range(3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [UnityVectorEnv, UnityParallelEnv])
def test_agents_out_of_step_are_pointed_to_the_pool(kind, make):
    with pytest.raises(InputError, match=r"cannot be put in lockstep.*adapters\.Pool"):
        env = make(kind, "--agents 2 --periods 1 2")
        env.reset()


@pytest.mark.slow
def test_agents_that_leave_do_not_hang_a_step(make):
    options = {"behavior": "Late", "overrides": {"timeout_wait": 3}}
    env = make(UnityVectorEnv, "--late-behavior 0 --late-behavior-leaves 2", **options)
    env.reset()
    with pytest.raises(InputError, match="some have left"):
        env.step(np.zeros((4, 2)))


@pytest.mark.slow
def test_what_was_queued_before_the_first_reset_reaches_every_launch(make):
    channel = RawBytesChannel(uuid.UUID(int=1))
    env = make(UnityVectorEnv, "--echo", side_channels=[channel])
    channel.send_raw_data(b"hi")
    for seed in range(2):
        env.reset(seed=seed)
        assert channel.get_and_clear_received_messages() == [b"hi"]


@pytest.mark.slow
def test_one_of_several_behaviours_is_chosen_by_name(make):
    with pytest.raises(InputError, match=r"'Fake', 'Late'\. Choose one"):
        make(UnityVectorEnv, "--late-behavior 0")
    assert make(UnityVectorEnv, "--late-behavior 3", behavior="Late").num_envs == 4
    with pytest.raises(InputError, match=r"The scene has \['Fake'\]"):
        make(UnityVectorEnv, behavior="Fkae")
    with pytest.raises(InputError, match="4 agents of 'Fake', and UnityEnv takes one"):
        make(UnityEnv)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--late-behavior 0", "--actions 0 --branches 3 3 --masks"])
def test_pettingzoos_own_checks(options, make):
    env = make(UnityParallelEnv, f"--agents 3 --lengths 2 5 5 {options}")
    if "--masks" not in options:  # this check draws actions without looking at the infos
        parallel_api_test(env, num_cycles=20)
    api_test(parallel_to_aec(env), num_cycles=20)


@pytest.mark.slow
def test_a_finished_agents_reward_is_delivered_once(make):
    env = parallel_to_aec(make(UnityParallelEnv, "--agents 3 --lengths 2 5 5 --reward 1"))
    env.reset()
    totals = dict.fromkeys(env.possible_agents, 0)
    for agent in env.agent_iter():
        _, reward, terminated, truncated, _ = env.last()
        totals[agent] += reward
        env.step(None if terminated or truncated else np.zeros(2, np.float32))
    assert totals == {"Fake_0": 2, "Fake_1": 5, "Fake_2": 5}


@pytest.mark.extended
def test_stable_baselines3_learns(make):
    env = make(UnityVecEnv, "--agents 20")
    model = PPO("MlpPolicy", env, 3e-3, n_steps=20, batch_size=100, gamma=0.1, seed=0, device="cpu")
    model.learn(6000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 6  # 2 at random
    assert all("terminal_observation" in info for info in _until_done(env))


def _until_done(env):
    while True:
        _, _, done, infos = env.step(np.zeros((20, 2)))
        if done.all():
            assert infos[0]["TimeLimit.truncated"]
            return infos


@pytest.mark.slow
def test_the_pool_takes_agents_as_they_come(make):
    pool = make(Pool, "--agents 2 --periods 1 2")
    counts = []
    for _ in range(4):
        steps = pool.recv()["Fake"]
        counts.append(steps.decision_count)
        pool.send({"Fake": np.zeros((steps.decision_count, 2))})
    assert counts == [2, 1, 2, 1]
    with pytest.raises(InputError, match="Call recv before"):
        pool.send({})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "message"),
    [
        (np.zeros((2, 4)), r"of the shape \[4, 2\]"),
        ({"continuous": np.zeros((4, 2))}, "Give it discrete actions"),
        ({"continuous": np.full((4, 2), np.nan), "discrete": [0] * 4}, "not a finite"),
        ({"continuous": np.zeros((4, 2)), "discrete": [3] * 4}, "whole number from 0"),
    ],
)
def test_bad_actions_never_reach_the_player(actions, message, make):
    pool = make(Pool, "--branches 3")
    pool.recv()
    with pytest.raises(InputError, match=message):
        pool.send({"Fake": actions})
    pool.send({"Fake": {"continuous": np.zeros((4, 2)), "discrete": [2] * 4}})
    assert pool.recv()["Fake"].decision_count == 4


@pytest.mark.slow
def test_a_build_that_fails_to_start_shows_its_log(make):
    with pytest.raises(RunError, match="the last words"):
        make(UnityVectorEnv, "--fail exit --at -1")


@pytest.mark.slow
def test_a_script_that_forgets_to_close_still_exits():
    code = "from unity_rl.adapters import UnityVectorEnv as E; env = E('standin:3dball')"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=30)


@pytest.mark.parametrize(
    "adapter", [Pool, UnityEnv, UnityVectorEnv, UnityVecEnv, UnityParallelEnv, UnityEnvironment]
)
def test_an_adapters_errors_name_its_own_arguments(adapter):
    first = next(iter(inspect.signature(adapter).parameters))
    with pytest.raises(InputError, match=f"a --env b. Give `{first}` the game's"):
        adapter("a --env b")


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [Pool, UnityEnv, UnityEnvironment])
def test_a_timeout_names_the_adapters_argument(adapter):
    with pytest.raises(RunError, match="raise `timeout_wait`"):
        adapter("standin:reacher", timeout_wait=0.01).recv()  # only a Pool gets as far as recv


@pytest.mark.parametrize(
    ("adapter", "phrases"),
    [
        (Pool, WITHOUT_RESUME),
        (lockstep.Lockstep, WITHOUT_RESUME),
        (UnityEnvironment, brains.OWN_PHRASES),
    ],
)
def test_no_message_of_a_pool_advises_what_an_adapter_lacks(adapter, phrases):
    accepted = set(inspect.signature(adapter).parameters)
    if "options" in accepted:
        accepted |= {"overrides", "timeout_wait"}
    named = set()  # the player's own arguments are not advice
    for path in [*ROOT.glob("unity_rl/pools/*.py"), *ROOT.glob("unity_rl/unity/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            text = getattr(node, "value", None)
            if (
                isinstance(text, str)
                and "--" in text
                and not re.search(r"-(port|pictures)\b", text)
            ):
                reworded = with_arguments(text.strip(), (), phrases)
                assert "--" not in reworded
                named |= set(re.findall(r"`(\w+)", reworded))
    assert {"overrides", "timeout_wait"} <= named <= accepted


@pytest.mark.slow
def test_an_adapter_out_of_restarts_is_not_told_to_resume(make):
    env = make(UnityEnvironment, "--fail exit --at 3", overrides={"max_restarts": 1})
    with pytest.raises(RunError, match=r"raise that setting, then try again\.$"):
        [env.step() for _ in range(20)]


def test_the_old_interface_follows_an_override_of_graphics(make):
    assert (
        make(UnityEnvironment, "", overrides={"engine.graphics": False})._engine.graphics is False
    )


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [Pool, UnityVectorEnv])
@pytest.mark.parametrize(
    ("env", "arguments", "warning"),
    [("gym:CartPole-v1", None, "has no effect"), ("standin:reacher", ["--legacy"], "call reset")],
)
def test_parameters_that_do_not_reach_the_game_are_warned_of(
    adapter, env, arguments, warning, caplog
):
    with contextlib.closing(adapter(env, env_args=arguments)) as game:
        if adapter is Pool:
            game.recv()
        game.set_parameters({"goal_size": 2})
    assert warning in caplog.text


def test_eval_is_not_told_to_resume(cli, monkeypatch):
    def fail(_):
        raise RunError("Fix it, then add --resume.")

    monkeypatch.setitem(COMMANDS, "eval", fail)
    assert "Fix it, then try again." in cli("eval", "x")[2]


def test_what_a_pool_logs_or_refuses_during_a_step_names_arguments(monkeypatch, caplog):
    def recv(pool):
        logging.getLogger("unity_rl.pools").warning("Raise --timeout-wait.")
        raise InputError("Fix it, then add --resume.")

    monkeypatch.setattr("unity_rl.pools.gym.GymPool.recv", recv)
    with Pool("gym:CartPole-v1") as pool, pytest.raises(InputError, match="then try again"):
        pool.recv()
    assert caplog.messages == ["Raise `timeout_wait`."]
