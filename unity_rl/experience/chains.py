"""Following the links between the transitions of a rollout."""

import numpy as np

from unity_rl.experience.transitions import Transitions


def successor_rows(rollout: Transitions) -> np.ndarray:
    """The row of the same episode's next transition, or -1 if the rollout does not hold one."""
    successors = np.full(len(rollout), -1)
    previous_rows = np.searchsorted(rollout.numbers[:-1], rollout.previous)
    linked = rollout.numbers[previous_rows] == rollout.previous
    successors[previous_rows[linked]] = np.flatnonzero(linked)
    return successors


def cut_chains(successors: np.ndarray, length: int | None) -> np.ndarray:
    """Unlink every so many transitions of an episode."""
    if length is None:
        return successors
    places = discounted_sums(np.ones(len(successors)), _predecessors(successors), 1.0)  # from 1
    return np.where(places % length == 0, -1, successors)


def discounted_sums(errors: np.ndarray, successors: np.ndarray, decay: float) -> np.ndarray:
    """A_t = δ_t + γλ A_{t+1}. Each pass doubles how far ahead the sums reach."""
    sums, weights = errors, np.where(successors < 0, 0, decay).astype(errors.dtype)
    while weights.any():
        sums = sums + weights * sums[successors]
        weights = weights * weights[successors]
        successors = successors[successors]
    return sums


def run_starts(successors: np.ndarray, length: int) -> np.ndarray:
    """With chains cut into runs of at most ``length``, the first row of each row's run."""
    predecessors = _predecessors(cut_chains(successors, length))
    firsts = np.where(predecessors < 0, np.arange(len(successors)), 0)
    return discounted_sums(firsts, predecessors, 1)


def _predecessors(successors: np.ndarray) -> np.ndarray:
    predecessors, linked = np.full(len(successors), -1), np.flatnonzero(successors >= 0)
    predecessors[successors[linked]] = linked
    return predecessors
