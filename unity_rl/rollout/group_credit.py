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
        self._began: dict[int, int] = {}  # of each open episode, by its latest transition's number
        self._endings: dict[int, list[_Ending]] = defaultdict(list)  # by group

    def add(self, transitions: Transitions, gamma: float) -> list[Transitions]:
        """Returns the batches that can be stored now."""
        groups, decided_at, outcome_at, own_rewards = Membership(*transitions.membership)
        if not groups.any():
            return [transitions]
        if len(self._began) > _MOST_EPISODES:
            self._began.clear()
            self._endings.clear()
        rows = np.flatnonzero(groups)
        columns = (transitions.numbers, transitions.previous, groups, decided_at, outcome_at)
        shared = (transitions.rewards - own_rewards).tolist()
        for row, number, previous, group, decided, outcome in np.column_stack(
            [rows, *(each[rows] for each in columns)]
        ).tolist():
            began = self._began.pop(previous, decided)
            for ending in self._endings.get(group, ()):
                if began < ending.left_at:
                    ending.count(decided, outcome, shared[row], gamma)
                else:
                    ending.replaced_at = decided
            if transitions.terminated[row]:
                last = transitions[np.array([row])]
                self._endings[group].append(_Ending(last, outcome, decided, outcome, shared[row]))
            elif not transitions.truncated[row]:
                self._began[number] = began

        is_held = transitions.terminated & (groups != 0)
        ready = [transitions[~is_held] if is_held.any() else transitions]
        for group, endings in list(self._endings.items()):
            ready += [each.credited() for each in endings if each.is_settled]
            endings[:] = [each for each in endings if not each.is_settled]
            if not endings:
                del self._endings[group]
        return [batch for batch in ready if len(batch)]
