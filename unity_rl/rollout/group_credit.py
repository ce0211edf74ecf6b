"""For replay: what a group earns after one of its agents has left, credited to that agent.

Without this, an agent that gives itself up for its group never learns that doing so paid.
"""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from unity_rl.rollout.transitions import Membership, Transitions

_SMALLEST_DISCOUNT = 0.02
# Episodes that vanish, as with a crashed player, would otherwise be remembered for good.
_MOST_EPISODES = 2**16
# A group that is made anew for each episode gets a new id, so the old one falls silent. These are
# the batches to wait for it: if none of its episodes is known to be open, and in any case.
_BRIEF_SILENCE, _LONGEST_SILENCE = 16, 2000


@dataclass(eq=False)
class _Ending:
    """An agent's last transition. Times are those of ``Membership``."""

    transition: Transitions
    left_at: int
    # The group's latest step that has been counted, and how much of its reward.
    decided_at: int
    outcome_at: int
    counted: float
    credit: float = 0.0
    discount: float = 1.0
    replaced_at: int = -1  # the latest decision in an episode that began after it left

    def count(self, decided_at: int, outcome_at: int, reward: float, gamma: float) -> None:
        """A step of a teammate. They all report the same rewards, which must count only once."""
        if decided_at >= self.outcome_at:
            self.decided_at, self.counted, self.discount = decided_at, 0.0, self.discount * gamma
        elif decided_at != self.decided_at or outcome_at <= self.outcome_at:
            return
        self.credit += self.discount * (reward - self.counted)
        self.outcome_at, self.counted = outcome_at, reward

    @property
    def is_settled(self) -> bool:
        return self.replaced_at >= self.outcome_at or self.discount < _SMALLEST_DISCOUNT

    def credited(self) -> Transitions:
        rewards = self.transition.rewards + np.float32(self.credit)
        return dataclasses.replace(self.transition, rewards=rewards)


class GroupCredit:
    """Holds back each ending in a group, until the teammates of that time have ended too."""

    def __init__(self) -> None:
        # Each open episode's start and group, by its latest transition's number.
        self._open: dict[int, tuple[int, int]] = {}
        self._endings: dict[int, list[_Ending]] = defaultdict(list)  # by group
        self._silences: dict[int, int] = {}  # batches since a row of each of those groups

    def add(self, transitions: Transitions, gamma: float) -> list[Transitions]:
        """Returns the batches that can be stored now."""
        groups, decided_at, outcome_at, own_rewards = Membership(*transitions.membership)
        if not (groups.any() or self._endings):
            return [transitions]
        if len(self._open) > _MOST_EPISODES:
            self._open.clear()
        rows = np.flatnonzero(groups)
        columns = (transitions.numbers, transitions.previous, groups, decided_at, outcome_at)
        shared = (transitions.rewards - own_rewards).tolist()
        for row, number, previous, group, decided, outcome in np.column_stack(
            [rows, *(each[rows] for each in columns)]
        ).tolist():
            began, _ = self._open.pop(previous, (decided, group))
            for ending in self._endings.get(group, ()):
                if began < ending.left_at:
                    ending.count(decided, outcome, shared[row], gamma)
                else:
                    ending.replaced_at = decided
            if transitions.terminated[row]:
                last = transitions[np.array([row])]
                self._endings[group].append(_Ending(last, outcome, decided, outcome, shared[row]))
            elif not transitions.truncated[row]:
                self._open[number] = began, group

        is_held = transitions.terminated & (groups != 0)
        ready = [transitions[~is_held] if is_held.any() else transitions]
        present = set(groups.tolist())
        for group, endings in list(self._endings.items()):
            self._silences[group] = 0 if group in present else self._silences[group] + 1
            is_over = self._is_over(group)
            ready += [each.credited() for each in endings if is_over or each.is_settled]
            endings[:] = [each for each in endings if not (is_over or each.is_settled)]
            if not endings:
                del self._endings[group], self._silences[group]
        return [batch for batch in ready if len(batch)]

    def _is_over(self, group: int) -> bool:
        if self._silences[group] == _BRIEF_SILENCE:
            return all(each != group for _, each in self._open.values())
        return self._silences[group] >= _LONGEST_SILENCE
