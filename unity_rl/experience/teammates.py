"""Finding, for each transition of a rollout, those of the same group at the same time."""

from typing import NamedTuple

import numpy as np

from unity_rl.experience.transitions import Membership, Transitions


class Teammates(NamedTuple):
    rows: np.ndarray  # [transitions, largest group]: its own row, then its teammates', then -1
    rewards: np.ndarray  # its own, its group's, and its teammates' own
    heirs: np.ndarray  # the row whose outcome it takes: its own, unless it left before the others


def find_teammates(rollout: Transitions) -> Teammates:
    """A teammate's row is its decision that was in force when the agent made its own."""
    groups, decided, heard, own_rewards = Membership(*rollout.membership)
    count = len(rollout)
    # One time line, on which each group has a stretch to itself. So has each agent without one.
    teams = np.unique(np.where(groups == 0, -1 - np.arange(count), groups), return_inverse=True)[1]
    origins = teams * (heard.max() - decided.min() + 1)
    begins, ends = origins + decided, origins + np.maximum(heard, decided + 1)
    order = np.argsort(begins, kind="stable")
    # The rows decided while row r was in force are order[first[r] : last[r]], itself among them.
    first, last = np.searchsorted(begins[order], begins), np.searchsorted(begins[order], ends)
    sums = np.append(0, own_rewards[order].cumsum(dtype=np.float64))
    rewards = rollout.rewards + (sums[last] - sums[first] - own_rewards).astype(np.float32)

    sizes = last - first
    mates = np.repeat(np.arange(count), sizes)
    agents = order[np.repeat(last - sizes.cumsum(), sizes) + np.arange(sizes.sum())]
    by_agent = np.lexsort((mates != agents, agents))
    agents, mates = agents[by_agent], mates[by_agent]
    columns = np.arange(len(agents)) - np.searchsorted(agents, agents)
    rows = np.full((count, columns.max() + 1), -1)
    rows[agents, columns] = mates

    ended, own_rows = rollout.terminated | rollout.truncated, np.arange(count)
    reaches = 2 * ends + ~ended
    is_outlived = np.maximum.accumulate(reaches[order])[last - 1] > reaches
    # An earlier decision's reward overlaps those that the agent has had, so it is taken over only
    # where there is more to come. A decision that took no time could lead back to itself.
    may_follow = is_outlived[:, None] | (decided[rows] == decided[:, None])
    may_follow &= (rows >= 0) & (heard > decided)[rows]
    # Rows are in the order that outcomes were heard, so the last one to end lasted longest.
    endurance = np.where(may_follow, rows + count * ~ended[rows], own_rows[:, None])
    heirs = np.where(ended, endurance.max(axis=1) % count, own_rows)
    return Teammates(rows, rewards, heirs)
