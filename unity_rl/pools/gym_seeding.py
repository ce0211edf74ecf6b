"""Seeding a Gymnasium game that draws from something other than its own ``np_random``."""

import contextlib
import copy
import pickle
import random
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.random import mtrand

_SEEDING_NAMES = {"seed", "seeding", "manual_seed", "default_rng", "RandomState", "Random"}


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


def fixed_generators(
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


def seed_members(environment: gymnasium.Env[Any, Any], seed: int, fixed: Collection[str]) -> None:
    """Seed its spaces and the generators that it holds, since its ``reset`` may ignore a seed."""
    game = environment.unwrapped
    for name in ("observation_space", "action_space"):
        if name not in vars(game) and isinstance(getattr(type(game), name, None), gymnasium.Space):
            setattr(game, name, copy.deepcopy(getattr(game, name)))  # its class shares that one
    seeds = np.random.default_rng(seed)
    for member in (
        game.np_random,
        *(each for name, each in vars(game).items() if name not in fixed),
    ):
        if isinstance(member, np.random.Generator):
            bits = member.bit_generator
            bits.state = type(bits)(int(seeds.integers(2**31))).state
        elif isinstance(member, gymnasium.Space | np.random.RandomState | random.Random):
            member.seed(int(seeds.integers(2**31)))


def seeds_itself(environment: gymnasium.Env[Any, Any]) -> bool:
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
