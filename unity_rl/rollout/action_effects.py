"""Finding actions that change nothing: a test of whether what follows a decision depends on it.

Let e be the part of an action that the observation does not explain, f the like part of one
outcome, such as the change of one input, and c either 1 or one input. If the action has no effect,
e·c·f has the mean 0, and z = Σ e·c·f / √Σ (e·c·f)² is close to a standard normal, in any units.
The factor c finds effects whose sign depends on the state, as a throttle's does on the heading.
"""

import functools
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from unity_rl.rollout.transitions import Transitions
from unity_rl.types import Spec

ENOUGH_STEPS = 16_000
_CLEAR_Z = 5.5  # which chance passes about once in 25 million
_MOST_INPUTS, _MOST_CONTEXTS = 512, 32
# Puzzles and games of memory hide what an action did. They are short, or have few states.
_LEAST_EPISODE_LENGTH, _LEAST_DISTINCT_CHANGES = 20, 100
_MOST_DELAY = 8  # decisions, from an action to its effect
_LEAST_DEVIATION = 0.1  # of an action that has really been tried
_HIDDEN_UNITS, _RIDGE = 96, 1e-4


class Action(NamedTuple):
    is_continuous: bool
    number: int  # among the continuous actions, or among the branches

    def __str__(self) -> str:
        return f"{'continuous action' if self.is_continuous else 'discrete branch'} {self.number}"


class ActionEffects:
    def __init__(self, spec: Spec) -> None:
        self.steps = 0
        self.has_found_any = False
        self._spec = spec
        count, branches = spec.continuous_actions, spec.discrete_branches
        actions = [Action(True, number) for number in range(count)]
        # Beside others, a choice of two is mostly a trigger, such as to shoot, which seldom hits.
        is_alone = count + len(branches) == 1
        actions += [Action(False, n) for n, size in enumerate(branches) if size > 2 - is_alone]
        # What an action does may show only in an image or a list, which this test cannot read.
        is_readable = all(len(each.shape) == 1 for each in spec.sensors)
        is_readable &= 0 < sum(each.size for each in spec.sensors) <= _MOST_INPUTS
        # For each action that has shown no effect so far: Σ e·c·f and Σ (e·c·f)².
        self._sums = {each: np.zeros((2, 1, 1)) for each in actions if is_readable}
        self._tried = dict.fromkeys(self._sums, 0)  # steps
        self._contexts = np.zeros(0, int)  # the inputs that serve as c

    @property
    def is_open(self) -> bool:
        """Whether more steps could change the verdict."""
        return bool(self._sums)

    @property
    def unproven(self) -> list[Action]:
        return list(self._sums)

    @property
    def useless(self) -> list[Action]:
        return [each for each in self._sums if self._tried[each] >= ENOUGH_STEPS]

    def add(self, batch: Transitions) -> None:
        """A thousand or more, in order, while it ``is_open``."""
        # NumPy's threads would spin while they wait for the cores that the players are using.
        with _thread_pools().limit(limits=1, user_api="blas"):
            self._test(batch)

    def _test(self, batch: Transitions) -> None:
        count = len(self._spec.sensors)  # which leaves out memory
        # With hundreds of inputs, a new array costs more than the sums on it, so few are made.
        inputs = np.hstack(batch.observations[:count], dtype=np.float32)
        outcomes = np.empty((len(batch), 2 * (inputs.shape[1] + 2)), np.float32)
        signed, roots = np.hsplit(outcomes, 2)
        results = batch.rewards[:, None], batch.terminated[:, None]
        np.concatenate([*batch.next_observations[:count], *results], axis=1, out=signed)
        changes, ended = signed[:, :-2], batch.terminated | batch.truncated
        changes -= inputs
        if not self.steps:
            distinct = len(np.unique(row_hashes(changes)))
            is_short = ended.mean() * _LEAST_EPISODE_LENGTH > 1
            if is_short or 1 < distinct < _LEAST_DISTINCT_CHANGES:
                self._sums.clear()
                return
        # Most actions show their effect at once, so the first batch gets a cheaper test.
        is_first, self.steps = not self.steps, self.steps + len(batch)
        contexts = np.ones((len(batch), 1), np.float32)
        # A root keeps rare jumps, as when a ray meets another wall, from drowning small changes.
        np.sqrt(np.abs(signed, out=roots), out=roots)
        np.copysign(roots, signed, out=signed)
        _standardize(inputs)
        _standardize(outcomes)
        chosen = [self._values(action, batch) for action in self._sums]
        if is_first:
            self._contexts = np.argsort(-np.abs(inputs).mean(axis=0))[:_MOST_CONTEXTS]
            _keep_residuals(inputs, chosen)
        else:
            _keep_residuals(inputs, [outcomes, *chosen])
            contexts = np.hstack([contexts, inputs[:, self._contexts]])
        squared = outcomes**2
        before = np.searchsorted(batch.numbers, batch.previous).clip(max=len(batch) - 1)
        has_before = (batch.numbers[before] == batch.previous)[:, None]
        for action, parts in zip(list(self._sums), chosen, strict=True):
            tried = parts[:, :1] if action.is_continuous else parts
            self._tried[action] += len(batch) * (tried.std(axis=0).min() >= _LEAST_DEVIATION)
            columns = [(parts[:, :, None] * contexts[:, None, :]).reshape(len(batch), -1)]
            delayed = parts
            for _ in range(_MOST_DELAY):
                columns.append(delayed := delayed[before] * has_before)
            weights = np.hstack(columns).T
            sums = self._sums[action] + [weights @ outcomes, weights**2 @ squared]
            if (sums[0] ** 2 > _CLEAR_Z**2 * sums[1] + 1e-6).any():
                del self._sums[action]
                self.has_found_any = True
            elif not is_first:
                self._sums[action] = sums

    def _values(self, action: Action, batch: Transitions) -> np.ndarray:
        if action.is_continuous:
            value = batch.continuous_actions[:, action.number].clip(-1, 1)
            return np.column_stack([value, np.abs(value)])
        choices = np.eye(self._spec.discrete_branches[action.number], dtype=np.float32)
        return choices[batch.discrete_actions[:, action.number]]


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Finding them takes milliseconds."""
    return ThreadpoolController()


def row_hashes(rows: np.ndarray) -> np.ndarray:
    """One number for each row, by which to count the distinct ones."""
    return np.einsum("ij,j->i", rows, np.cos(np.arange(rows.shape[1])))  # @ would copy the rows


def _keep_residuals(inputs: np.ndarray, targets: list[np.ndarray]) -> None:
    """From each [steps, columns] array, subtract its ridge regression on the inputs.

    Neither a policy nor a game is linear, so it also gets a random hidden layer.
    """
    count, width = inputs.shape
    mixing = np.random.default_rng(0).standard_normal((width + 1, _HIDDEN_UNITS), np.float32)
    hidden = np.maximum(inputs @ mixing[1:] / width**0.5 + mixing[0], 0)
    basis = np.hstack([inputs, hidden - hidden.mean(axis=0)])
    gram = basis.T @ basis + _RIDGE * count * np.eye(basis.shape[1])
    for values in targets:
        values -= values.mean(axis=0)
    solved = np.linalg.solve(gram, np.hstack([basis.T @ values for values in targets]))
    ends = np.cumsum([values.shape[1] for values in targets[:-1]], dtype=int)
    for values, weights in zip(targets, np.hsplit(solved.astype(np.float32), ends), strict=True):
        values -= basis @ weights


def _standardize(values: np.ndarray) -> None:
    values -= values[0].copy()  # exactly 0 where nothing varies
    values -= values.mean(axis=0)
    values /= np.maximum(np.sqrt(np.einsum("ij,ij->j", values, values) / len(values)), 1e-9)
