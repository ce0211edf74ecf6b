"""Gymnasium games as the users of other libraries write them."""

import random
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces

import unity_rl
from unity_rl import InputError
from unity_rl.pools.gym import GymPool, make_environment
from unity_rl.pools.gym_spaces import ObservationReader
from unity_rl.rollout.collector import Collector, Controller
from unity_rl.rollout.exploration import RandomPolicy
from unity_rl.runner.selection import load_policy
from unity_rl.storage.checkpoints import load_checkpoint
from unity_rl.types import Sensor

PICTURE = spaces.Box(0, 255, (20, 20, 3), np.uint8)
NESTED = spaces.Dict(
    body=spaces.Dict(eyes=spaces.Tuple([PICTURE]), speed=spaces.Box(0, 1, (2,))),
    mood=spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)),
)
SMALL = {"algorithm.hidden_sizes": [8], "algorithm.rollout_size": 40, "algorithm.batch_size": 20}


class Game(gymnasium.Env):
    """Its episodes are cut after three steps, and a higher action pays more."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(4)

    def __init__(self, **members):
        self.sent, self.count = [], 0
        vars(self).update(members)

    def observe(self):
        return np.zeros(1, np.float32)

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observe(), self.info()

    def step(self, action):
        assert action in self.action_space
        self.sent.append(action)
        self.count += 1
        return self.observe(), float(np.sum(action)), False, self.count == 3, self.info()


@pytest.fixture
def register():
    def register(make):
        gymnasium.registry.pop("Game-v0", None)
        gymnasium.register("Game-v0", make)
        return "gym:Game-v0"

    yield register
    gymnasium.registry.pop("Game-v0", None)


def train(env, overrides=None, **arguments):
    arguments = {"max_steps": 80, "num_envs": 2, "seed": 1} | arguments
    return unity_rl.train("ppo", env=env, overrides=SMALL | (overrides or {}), **arguments)


def play(pool, exchanges=40):
    collector = Collector(pool, lambda _, spec: Controller(RandomPolicy(spec, 0), False))
    collector.reset()
    return [collector.collect()["A"].transitions for _ in range(exchanges)]


def actions_sent(game):
    play(GymPool("A", lambda: game, 1, 0))
    return np.array(game.unwrapped.sent)


@pytest.mark.slow
def test_no_forbidden_action_is_sent_in_training_or_in_evaluation(register, final_evaluation):
    sent, space = [], spaces.Discrete(4, start=-1)
    env = register(lambda: Game(sent=sent, action_space=space, action_masks=lambda: [1, 1, 0, 0]))
    run = train(env, {"evaluation.interval": 40, "evaluation.episodes": 2})["run"]
    assert set(sent) == {-1, 0}
    for options in ({}, {"checkpoint": "latest"}):  # the model, then a checkpoint
        sent.clear()
        unity_rl.evaluate(run, episodes=4, **options)
        assert sent and set(sent) <= {-1, 0}


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return np.array([True, False, True, False])


def observed_mask(key, other, space, mask):
    members = {key: space, other: Game.observation_space}
    observation = {key: mask, other: np.zeros(1, np.float32)}
    return Game(observation_space=spaces.Dict(members), observe=lambda: observation)


MASKED = {
    "inside wrappers": lambda: gymnasium.Wrapper(Game(action_masks=lambda: [1, 0, 1, 0])),
    "on a wrapper": lambda: gymnasium.Wrapper(Masker(Game())),
    "an attribute": lambda: Game(action_masks=np.int8([1, 0, 1, 0])),
    "info": lambda: Game(info=lambda: {"action_mask": np.int8([1, 0, 1, 0])}),
    "two places": lambda: Game(
        info=lambda: {"action_masks": [1, 0, 1, 1]}, action_masks=lambda: [1, 1, 1, 0]
    ),
    "RLlib": lambda: observed_mask(
        "action_mask", "observations", spaces.Box(0, 1, (4,)), np.float32([1, 0, 1, 0])
    ),
    "PettingZoo": lambda: observed_mask(
        "action_mask", "observation", spaces.MultiBinary(4), np.int8([1, 0, 1, 0])
    ),
    "Tianshou": lambda: observed_mask("mask", "obs", spaces.MultiBinary(4), [1, 0, 1, 0]),
}


@pytest.mark.parametrize("style", MASKED)
def test_a_mask_is_found_wherever_a_library_puts_it(style):
    assert set(actions_sent(MASKED[style]())) == {0, 2}


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.MultiDiscrete([2, 3], np.int32, start=[5, 0]), [0, 1, 1, 0, 1], [{6}, {0, 2}]),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1]), [{1}, {0, 2}]),
        (spaces.MultiBinary(3), [1, 0, 0, 1, 1, 1], [{0}, {1}, {0, 1}]),
        (spaces.MultiBinary((1, 2)), [[1, 0], [1, 1]], [{0}, {0, 1}]),
    ],
)
def test_each_branch_has_its_own_part_of_a_mask(space, mask, expected):
    sent = actions_sent(Game(action_space=space, action_masks=lambda: mask))
    assert list(map(set, sent.reshape(len(sent), -1).T)) == expected


@pytest.mark.parametrize("mask", [[0, 2], [0, 1, 2, 3], [0, -np.inf, 0, 0], []])
def test_a_list_of_moves_or_of_logits_is_not_taken_for_a_mask(mask):
    with pytest.raises(InputError, match=r"action_masks\(\) gives.*needs 4 values"):
        actions_sent(Game(action_masks=lambda: mask))


def test_an_observed_mask_of_another_size_is_reported(caplog):
    game = observed_mask("action_mask", "observations", spaces.MultiBinary(2), [1, 0])
    assert set(actions_sent(game)) == {0, 1, 2, 3}
    assert "'action_mask' forbids nothing" in caplog.text


@pytest.mark.slow
def test_episodes_run_past_the_registered_limit(observed):
    summary = train("gym:MountainCar-v0", {"max_episode_steps": 1000}, max_steps=240, num_envs=1)
    assert not any(each.truncated.any() for each in observed)
    (result,) = unity_rl.evaluate(summary["run"], episodes=1, deterministic=True)[
        "behaviors"
    ].values()
    assert result["mean_length"] == 1000


@pytest.mark.parametrize(("limit", "length"), [(None, 200), (50, 50), (1000, 1000)])
@pytest.mark.parametrize("env_id", ["MountainCar-v0", "Game-v0"])
def test_the_time_limit_is_the_one_that_was_set(env_id, limit, length, register):
    register(lambda: gymnasium.Wrapper(gymnasium.make("MountainCar-v0")))
    game = make_environment(env_id, limit)
    game.reset(seed=0)
    assert [game.step(1)[3] for _ in range(length)] == [False] * (length - 1) + [True]


def test_floats_in_a_space_of_bytes_are_refused(register):
    frame = np.linspace(0.3, 0.95, 1200).reshape(PICTURE.shape)
    env = register(lambda: Game(observation_space=PICTURE, observe=lambda: frame))
    with pytest.raises(InputError, match=r"declared as uint8.*0\.3 to 0\.95.*dtype=np\.float32"):
        train(env)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (PICTURE, np.ones(PICTURE.shape), "float64 values from 1 to 1"),
        (PICTURE, np.full(PICTURE.shape, 300), "from 300 to 300"),
        (PICTURE, np.full(PICTURE.shape, -1), "from -1 to -1"),
        (PICTURE, np.full(PICTURE.shape, np.nan), "from nan"),
        (PICTURE, np.zeros((3, 20, 20), np.uint8), r"\(3, 20, 20\).*declares \(20, 20, 3\)"),
        (spaces.Box(0, 1, (3,)), np.zeros(4), r"\(4,\).*declares \(3,\)"),
        (spaces.Discrete(3), -1, "is -1.*allows 0 to 2"),
        (spaces.Dict(a=spaces.MultiDiscrete([2, 2])), {"a": [2, 0]}, r"'a' is \[2 0\]"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, "lacks the member 'a'"),
    ],
)
def test_an_observation_that_would_be_misread_is_refused(space, observation, message):
    with pytest.raises(InputError, match=message):
        ObservationReader(space).read(observation)


def test_a_loose_observation_that_loses_nothing_is_read():
    reader = ObservationReader(PICTURE)
    frames = [np.zeros(1200), np.full(PICTURE.shape, 200.4), np.ones((1, *PICTURE.shape))]
    assert [reader.read(frame)[0].max() for frame in frames] == [0, 200, 1]
    assert ObservationReader(spaces.Box(0, 1, (2,))).read([[5, -5]])[0].tolist() == [5, -5]
    assert ObservationReader(spaces.Discrete(3, start=-1)).read(-1)[0].tolist() == [1, 0, 0]


def test_a_reset_that_returns_only_an_observation_is_refused():
    game = Game(reset=lambda seed: (0.5, 0.5))
    with pytest.raises(InputError, match="return observation, "):
        actions_sent(game)


def test_an_image_is_found_at_any_depth():
    reader, observation = ObservationReader(NESTED), NESTED.sample()
    assert reader.sensors == (
        Sensor("body/eyes/0", (3, 20, 20), "uint8"),
        Sensor("body/speed", (2,)),
        Sensor("mood", (5,)),
    )
    image = reader.read(observation)[0]
    assert (image.transpose(1, 2, 0) == observation["body"]["eyes"][0]).all()


@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [
        ((8, 8, 111), "auto", 2),  # chess
        ((119, 8, 8), "auto", 0),
        ((4, 4, 16), "auto", 2),  # 2048
        ((10, 9, 14), "auto", 2),  # xiangqi
        ((14, 10, 9), "auto", 0),
        ((3, 3, 2), "auto", 2),
        ((2, 3, 3), "auto", 0),
        ((20, 10, 7), "auto", 2),
        ((210, 160, 3), "auto", 2),
        ((3, 4, 10), "auto", 0),
        ((5, 9, 30), "hwc", 2),
        ((8, 8, 8), "chw", 0),
    ],
)
def test_the_channels_of_a_board_are_found(shape, layout, axis):
    board = np.random.default_rng(0).integers(2, size=shape)
    for space in (spaces.Box(0, 1, shape, bool), spaces.MultiBinary(shape)):
        (read,) = ObservationReader(space, layout=layout).read(board)
        assert np.array_equal(read, np.moveaxis(board, axis, 0))


def test_a_board_of_small_numbers_is_not_divided_by_255():
    reader = ObservationReader(spaces.Box(0, 6, (5, 5), np.uint8))
    assert reader.sensors == (Sensor("observation", (1, 5, 5), "float32"),)


@pytest.mark.slow
def test_a_run_of_the_first_format_reads_its_game_as_it_began_to(register, caplog):
    space = spaces.Dict(
        board=spaces.Box(0, 6, (4, 4, 9), np.uint8), nested=NESTED["body"], unit=PICTURE
    )
    observation = space.sample() | {"unit": np.full(PICTURE.shape, 0.5)}
    env = register(lambda: Game(observation_space=space, observe=lambda: observation))
    assert ObservationReader(space, layout="legacy").sensors == (
        Sensor("board", (4, 4, 9), "uint8"),
        Sensor("nested", (1202,)),
        Sensor("unit", (3, 20, 20), "uint8"),
    )
    run = Path(train(env, {"gym_image_layout": "legacy"}, max_steps=40)["run"])
    stored = yaml.safe_load((run / "configuration.yaml").read_text())
    del stored["gym_image_layout"]
    (run / "configuration.yaml").write_text(yaml.safe_dump(stored | {"format_version": 1}))
    caplog.clear()
    assert unity_rl.evaluate(run, episodes=1)["complete"]
    assert "misreads the game's images" in caplog.text
    assert "declared as uint8" in caplog.text
    assert unity_rl.train("ppo", resume=True, max_steps=80)["behaviors"]["Game-v0"]["steps"] == 80


@pytest.mark.slow
def test_weights_that_read_a_board_divided_by_255_are_not_given_its_plain_values(register):
    board = spaces.Box(0, 6, (8, 8, 2), np.uint8)
    env = register(lambda: Game(observation_space=board, observe=board.sample))
    legacy = {"gym_image_layout": "legacy"}
    train(env, legacy, max_steps=4)
    with pytest.raises(InputError, match=r"divided by 255.*gym_image_layout.*legacy"):
        train(env, run_id="new", initialize_from="ppo", max_steps=4)
    assert train(env, legacy, run_id="new", initialize_from="ppo", max_steps=4)["models"]


class Careless(Game):
    """It draws from everything, from the moment that it is made, and ignores its seed."""

    observation_space = spaces.Box(0, 1, (11,))

    def __init__(self):
        super().__init__(level=[np.random.rand(), random.random(), torch.rand(1).item()])
        self.own = np.random.default_rng()
        self.old, self.python = np.random.RandomState(), random.Random()

    def observe(self):
        generators = np.random, random, self.np_random, self.own, self.old, self.python
        drawn = [each.random() for each in generators]
        sample = self.observation_space.sample()[0]
        return np.float32([*self.level, *drawn, torch.rand(1).item(), sample])


class Reseeding(Careless):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        self.own = np.random.default_rng(seed)
        return super().reset(seed=seed)


class Inheriting(Reseeding):
    def reset(self, *, seed=None, options=None):
        return self.begin(seed)

    def begin(self, seed):
        return super().reset(seed=seed)


def observations_of(pool):
    return np.concatenate([each.observations[0] for each in play(pool, 8)])


@pytest.mark.parametrize("game", [Careless, Reseeding, Inheriting])
def test_a_seed_fixes_every_draw_of_a_game(game):
    def seen(seed, **options):
        return observations_of(GymPool("A", game, 2, seed, **options))

    first = seen(1)
    assert (first == seen(1)).all()
    assert (first != seen(2)).all()
    assert (first != seen(1, first_worker=2)).all()  # as in another of Ray's actors
    assert len(np.unique(first[:, 3:])) == first[:, 3:].size  # no copy or episode repeats


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_the_game_seeds_itself_is_left_alone(kind, copies):
    def make():
        game = Game(level=kind(42))
        game.observe = lambda: np.float32([game.level.random()])
        return game

    assert observations_of(GymPool("A", make, copies, 1))[0] == np.float32(kind(42).random())


@pytest.mark.parametrize("choices", [3, 4])
def test_a_mask_below_a_wrapper_that_changes_the_actions_is_not_used(choices, caplog):
    def make():
        game = Game(action_masks=lambda: [1, 0, 1, 1])
        return gymnasium.wrappers.TransformAction(game, lambda a: 3 - a, spaces.Discrete(choices))

    assert not any(each.forbidden.any() for each in play(GymPool("A", make, 1, 0), 5))
    assert "TransformAction changes its actions" in caplog.text


def test_floats_that_just_pass_1_are_no_bytes_either():
    with pytest.raises(InputError, match="declared as uint8"):
        glare = np.full(PICTURE.shape, 1.01)
        play(GymPool("A", lambda: Game(observation_space=PICTURE, observe=lambda: glare), 1, 0))


def test_lent_copies_do_not_depend_on_how_long_they_trained():
    pools = [GymPool("A", Careless, 2, 1) for _ in range(2)]
    play(pools[0], 5)
    assert np.array_equal(*(observations_of(pool.subset(2, 7)) for pool in pools))


def test_a_game_leaves_the_programs_own_generators_alone():
    def draws(between):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        np.random.randn()
        between()
        return np.random.randn(), random.random(), torch.rand(1).item()

    assert draws(lambda: play(GymPool("A", Reseeding, 2, 1), 5)) == draws(lambda: None)


@pytest.mark.slow
def test_two_runs_with_one_seed_are_equal(register, observed):
    env = register(Careless)
    train(env, run_id="a")
    first = np.concatenate([each.observations[0] for each in observed])
    observed.clear()
    train(env, {"evaluation.interval": 40, "evaluation.episodes": 1}, run_id="b")
    assert np.array_equal(first, np.concatenate([each.observations[0] for each in observed]))
    weights = (load_checkpoint(*Path("results", name).glob("*/*-80*.pt")) for name in "ab")
    torch.testing.assert_close(
        *(load_policy(each).state_dict() for each in weights), rtol=0, atol=0
    )


@pytest.mark.extended
def test_a_game_that_is_first_to_import_torch_is_seeded_too():
    Path("level.py").write_text(
        "import gymnasium, numpy as np, torch\n"
        "from gymnasium.envs.classic_control import CartPoleEnv\n"
        "LEVEL = np.random.rand()\n"
        "def make():\n"
        "    print(LEVEL, torch.rand(1).item())\n"
        "    return CartPoleEnv()\n"
        "gymnasium.register('Level-v0', make)\n"
    )
    code = "from unity_rl.adapters import Pool; Pool('gym:level:Level-v0', seed=1).close()"
    first, second = (subprocess.check_output([sys.executable, "-c", code]) for _ in range(2))
    assert first == second != b""
