"""Copies of a Gymnasium environment as an ``EnvPool``. Each is a worker with one agent."""

import contextlib
import importlib
import pickle
import random
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy as shallow_copy
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from numpy.random import mtrand

from unity_rl.errors import InputError, RunError
from unity_rl.pools.gym_spaces import ActionWriter, MaskReader, ObservationReader
from unity_rl.settings.parameters import Sampler
from unity_rl.types import Actions, Spec, Statistic, Steps, agent_keys

_SEEDING_NAMES = {"seed", "seeding", "manual_seed", "default_rng", "RandomState", "Random"}


class _Entry(NamedTuple):
    copy: int
    observations: list[np.ndarray]
    reward: float
    ended: bool
    truncated: bool
    forbidden: np.ndarray | None  # None if the game gave no mask
    branch_rewards: Any


class GymPool:
    def __init__(
        self,
        name: str,
        make: Callable[[], gymnasium.Env[Any, Any]],
        copies: int,
        seed: int,
        frame_stack: int = 1,
        first_worker: int = 0,
        image_layout: str = "auto",
    ) -> None:
        self._first_worker = first_worker
        self.process_count = self.restarts = 0
        self.waited_seconds = 0.0
        self._name = name
        self.teams: dict[str, dict[int, int]] = {}
        self._environments: list[gymnasium.Env[Any, Any]] = []
        self._owned = self._environments  # those that it closes
        try:
            with GlobalGenerators(_draw_seed(np.random.default_rng([seed, first_worker, 1]))):
                for _ in range(copies):
                    self._environments.append(make())
                self._fixed = _fixed_generators(self._environments, make)
            first = self._environments[0]
            self._reader = ObservationReader(first.observation_space, frame_stack, image_layout)
            self._writer = ActionWriter(first.action_space)
            self._masks = MaskReader(first, self._writer.discrete_branches)
            self._seeds_every_episode = _seeds_itself(first)
            self._spec = Spec(
                self._reader.sensors,
                self._writer.continuous_actions,
                self._writer.discrete_branches,
                action_bounds=self._writer.bounds,
            )
            self.specs = {name: self._spec}
            self._seed(seed)
        except BaseException:  # a copy may have started a simulator
            self.close()
            raise
        self._actions: np.ndarray | None = None
        self._latest: dict[int, list[np.ndarray]] = {}  # each copy's observations

    def subset(self, copies: int, seed: int) -> "GymPool":
        """A pool of its first copies, seeded anew, since a simulator may allow no more copies."""
        pool = shallow_copy(self)
        pool._environments, pool._owned, pool._latest = self._environments[:copies], [], {}
        pool._seed(seed)
        return pool

    def start(self) -> None:
        pass  # the copies were made with the pool

    def reset(self) -> None:
        self._actions = None

    def send(self, actions: Mapping[str, Actions]) -> None:
        self._actions = self._writer.write(actions[self._name])

    def recv(self) -> dict[str, Steps]:
        try:
            started = time.perf_counter()
            with self._generators:
                entries = self._advance()
            self.waited_seconds += time.perf_counter() - started
            return {self._name: self._to_steps(entries)}
        except InputError as error:
            raise InputError(f"In the Gymnasium environment '{self._name}', {error}") from error
        except Exception as error:
            raise RunError(
                f"The Gymnasium environment '{self._name}' failed with {error!r}. "
                "Run again with --debug to see where."
            ) from error

    def set_parameters(self, samplers: Mapping[str, Sampler]) -> bool:
        return False  # it has none, which the settings have warned of

    def take_lost_workers(self) -> list[int]:
        return []

    def take_statistics(self) -> list[Statistic]:
        return []

    @property
    def frame_rate(self) -> float:
        return self._environments[0].metadata.get("render_fps") or 30

    def draw(self) -> np.ndarray:
        """The first copy, as [height, width, 3] bytes."""
        try:
            with GlobalGenerators(0):  # watching must not change the game's own draws
                pixels = np.asarray(self._environments[0].render())
            if pixels.ndim != 3 or pixels.shape[2] not in (3, 4):
                raise ValueError("render() gave no colour image")
        except Exception as error:
            raise InputError(
                f"Cannot draw '{self._name}': {error!r}. It needs the render mode rgb_array, and "
                "whatever library that uses."
            ) from error
        if pixels.dtype.kind == "f" and pixels.max() <= 1:  # as matplotlib takes them
            pixels = (pixels * 255).round()
        return pixels[:, :, :3].astype(np.uint8)

    def close(self) -> None:
        environments, self._owned = self._owned, []
        for environment in environments:
            environment.close()

    def _seed(self, seed: int) -> None:
        # Not seed + copy: runs with neighbouring seeds would then share most of their episodes.
        count = self._first_worker + len(self._environments)
        seeds = np.random.SeedSequence(seed).generate_state(count)
        self._seeds: list[int | None] = seeds[self._first_worker :].tolist()
        self._later_seeds = np.random.default_rng([seed, self._first_worker, 2])
        self._generators = GlobalGenerators(_draw_seed(self._later_seeds))
        with self._generators:
            for environment in self._environments:
                _seed_members(environment, _draw_seed(self._later_seeds), self._fixed)

    def _advance(self) -> list[_Entry]:
        if self._actions is None:
            return [self._begin_episode(copy) for copy in range(len(self._environments))]
        entries = []
        for copy, action in enumerate(self._actions):
            entries.append(self._step(copy, action))
            if entries[-1].ended:
                entries.append(self._begin_episode(copy))
        return entries

    def _step(self, copy: int, action: np.ndarray) -> _Entry:
        environment = self._environments[copy]
        observation, reward, terminated, truncated, info = environment.step(action)
        ended = bool(terminated or truncated)
        reward = reward.item() if isinstance(reward, np.ndarray) else float(reward)
        stack = self._latest[copy] = self._reader.read(observation, self._latest[copy])
        forbidden = None  # nothing follows a termination, so no target reads its mask
        if not terminated:
            read = self._masks.read_final if ended else self._masks.read
            forbidden = read(environment, observation, info)
        by_branch = shallow_copy(info.get("branch_rewards", reward))  # a reset may reuse the array
        return _Entry(copy, stack, reward, ended, ended and not terminated, forbidden, by_branch)

    def _begin_episode(self, copy: int) -> _Entry:
        environment = self._environments[copy]
        result = environment.reset(seed=self._seeds[copy])
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], Mapping | None)):
            raise InputError(
                "reset() does not return an observation and an info dictionary. End it with "
                "'return observation, {}'."
            )
        observation, info = result
        self._seeds[copy] = _draw_seed(self._later_seeds) if self._seeds_every_episode else None
        self._latest[copy] = self._reader.read(observation)
        forbidden = self._masks.read(environment, observation, info or {})
        return _Entry(copy, self._latest[copy], 0.0, False, False, forbidden, 0.0)

    def _to_steps(self, entries: list[_Entry]) -> Steps:
        copies, observations, rewards, ended, truncated, masks, _ = zip(*entries, strict=True)
        count, branches = len(entries), self._spec.discrete_branches
        forbidden = np.zeros((count, sum(branches)), bool)
        branch_rewards = np.empty((count, len(branches)), np.float32)
        for row, entry in enumerate(entries if branches else ()):
            branch_rewards[row] = entry.branch_rewards
            if entry.forbidden is not None:
                forbidden[row] = entry.forbidden
        return Steps(
            keys=agent_keys(self._first_worker + np.array(copies), 0, np.zeros(count, np.int32)),
            observations=tuple(map(np.array, zip(*observations, strict=True))),
            rewards=np.array(rewards, np.float32),
            ended=np.array(ended),
            truncated=np.array(truncated),
            forbidden=forbidden,
            group_ids=np.zeros(count, np.int32),
            group_rewards=np.zeros(count, np.float32),
            branch_rewards=branch_rewards if branches else None,
            has_final_mask=np.array(ended) & [mask is not None for mask in masks],
        )


def import_game(env_id: str) -> None:
    """Ahead of making it, so that a torch which it imports can be seeded for the first copy."""
    module, _, name = env_id.rpartition(":")
    # gym:MODULE:ID finds a module in the working folder, however the trainer was started.
    if module and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        # A level that is drawn on import is then the same in every run and every process.
        with GlobalGenerators(0):
            if module:
                importlib.import_module(module)
            entry_point = getattr(gymnasium.registry.get(name), "entry_point", None)
            if isinstance(entry_point, str):
                importlib.import_module(entry_point.partition(":")[0])
    except Exception as error:
        raise _cannot_make(env_id, error) from error


def make_environment(
    env_id: str, max_episode_steps: int | None = None, draws: bool = False
) -> gymnasium.Env[Any, Any]:
    options: dict[str, Any] = {"render_mode": "rgb_array"} if draws else {}
    try:
        environment = gymnasium.make(env_id, max_episode_steps, disable_env_checker=True, **options)
    except Exception as error:
        raise _cannot_make(env_id, error) from error
    # An entry point that wraps another registered game brings that game's limit along.
    layer = environment
    while max_episode_steps and isinstance(layer, gymnasium.Wrapper):
        if isinstance(layer, gymnasium.wrappers.TimeLimit):
            layer._max_episode_steps = max(layer._max_episode_steps, max_episode_steps)
        layer = layer.env
    return environment


def _cannot_make(env_id: str, error: Exception) -> InputError:
    return InputError(
        f"Cannot make the Gymnasium environment '{env_id}'. {type(error).__name__}: {error}"
    )


class GlobalGenerators:
    """Inside ``with``, the module-level generators of numpy, Python and torch are a game's own.

    So neither the trainer nor the calling program shifts the game's draws, or is shifted by them.
    """

    def __init__(self, seed: int) -> None:
        # All three are Mersenne Twisters, so one seed would give them related numbers.
        numpy, python, self._torch_seed = np.random.SeedSequence(seed).generate_state(3).tolist()
        self._numpy: np.random.BitGenerator = np.random.MT19937(numpy)
        self._python = random.Random(python).getstate()
        self._torch_state: Any = None
        self._torch: Any = None
        self._outer_numpy: Any = None

    def __enter__(self) -> None:
        self._torch = sys.modules.get("torch")  # it takes seconds to import, for nothing if unused
        if self._torch and self._torch_state is None:
            self._torch_state = self._torch.Generator().manual_seed(self._torch_seed).get_state()
        self._outer_numpy = mtrand.get_state(legacy=False)
        self._swap()

    def __exit__(self, *exception: object) -> None:
        self._swap()
        if self._outer_numpy["has_gauss"]:  # a swap drops the spare one of a pair of normal draws
            mtrand.set_state(self._outer_numpy)

    def _swap(self) -> None:
        numpy, python = mtrand.get_bit_generator(), random.getstate()
        mtrand.set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._numpy, self._python = numpy, python
        if self._torch:
            state = self._torch.get_rng_state()
            self._torch.set_rng_state(self._torch_state)
            self._torch_state = state


def _fixed_generators(
    environments: Sequence[gymnasium.Env[Any, Any]], make: Callable[[], gymnasium.Env[Any, Any]]
) -> set[str]:
    """The attributes that its author gave a seed, as for a level that never changes. They are
    those that two new copies have in the same state."""
    first = {
        name: member
        for name, member in vars(environments[0].unwrapped).items()
        if isinstance(member, np.random.Generator | np.random.RandomState | random.Random)
        and not (name == "_np_random" or isinstance(member, random.SystemRandom))
    }
    if not first:
        return set()
    with contextlib.nullcontext(environments[1]) if environments[1:] else make() as other:
        second = vars(other.unwrapped)
        return {
            name
            for name, member in first.items()
            if member is not second.get(name)
            and pickle.dumps(member) == pickle.dumps(second.get(name))
        }


def _seed_members(environment: gymnasium.Env[Any, Any], seed: int, fixed: Collection[str]) -> None:
    """Seed its spaces and the generators that it holds, since its ``reset`` may ignore a seed."""
    game = environment.unwrapped
    for name in ("observation_space", "action_space"):
        if name not in vars(game) and isinstance(getattr(type(game), name, None), gymnasium.Space):
            setattr(game, name, deepcopy(getattr(game, name)))  # its class shares that one
    seeds = np.random.default_rng(seed)
    members: list[Any] = [game.np_random]  # reading it may create it
    members += [each for name, each in vars(game).items() if name not in fixed]
    for member in members:
        if isinstance(member, np.random.Generator):
            bits = member.bit_generator
            bits.state = type(bits)(_draw_seed(seeds)).state
        elif isinstance(member, gymnasium.Space | np.random.RandomState | random.Random):
            member.seed(_draw_seed(seeds))


def _seeds_itself(environment: gymnasium.Env[Any, Any]) -> bool:
    """Whether its ``reset`` has a call such as ``np.random.seed(seed)``.

    Given None, that call seeds from the operating system, so such a game needs a seed for every
    episode. Others get only one, as Gymnasium asks: a seed makes some load their simulator again.
    """
    classes = type(environment.unwrapped).__mro__
    own = [vars(each) for each in classes if not each.__module__.startswith("gymnasium.")]
    reached, waiting = set(), {"reset"}
    while waiting:  # through its parents' methods, and those that they call
        reached.add(name := waiting.pop())
        for code in (getattr(members.get(name), "__code__", None) for members in own):
            waiting |= set(code.co_names if code else ()) - reached
    return not _SEEDING_NAMES.isdisjoint(reached)


def _draw_seed(random: np.random.Generator) -> int:
    return int(random.integers(2**31))
