"""The plainest tracker there can be: a dictionary, and one entry at a time."""

import numpy as np


class ReferenceTracker:
    def __init__(self):
        self.open = {}
        self.count = 0

    def clear(self):
        self.open.clear()

    def feed(self, entries, actions):
        actions = iter(actions)
        transitions, episodes = [], []
        for key, observation, reward, ending in entries:
            previous, total, length = -1, 0.0, 0
            if key in self.open:
                before, action, previous, total, length = self.open.pop(key)
                ends = (ending == "terminal", ending == "truncated")
                transitions.append(
                    (self.count, previous, before, action, reward, observation, *ends)
                )
                previous, total, length = self.count, total + reward, length + 1
                self.count += 1
                if ending:
                    episodes.append((total, length))
            if not ending:
                self.open[key] = (observation, next(actions), previous, total, length)
        return transitions, episodes


def as_rows(transitions):
    """A tracker's arrays in the form that the reference gives."""

    def flat(sensors, row):
        return np.concatenate([sensor[row].ravel() for sensor in sensors]).tolist()

    return [
        (
            transitions.numbers[row],
            transitions.previous[row],
            flat(transitions.observations, row),
            flat([transitions.continuous_actions, transitions.discrete_actions], row),
            transitions.rewards[row],
            flat(transitions.next_observations, row),
            transitions.terminated[row],
            transitions.truncated[row],
        )
        for row in range(len(transitions))
    ]


def irregular_batches(seed, batches=150):
    """Agents that skip, end, end twice, change ids and vanish. Each observation is unique."""
    random = np.random.default_rng(seed)
    keys = list(range(int(random.integers(1, 50))))
    next_key, clock = len(keys), 0
    for _ in range(batches):
        entries = []
        for index in random.integers(len(keys), size=random.integers(1, 2 * len(keys) + 1)):
            clock += 1
            ending = [None, None, None, None, None, "terminal", "truncated"][random.integers(7)]
            entries.append((keys[index], [float(clock)], float(random.integers(-3, 4)), ending))
            if random.random() < 0.03:
                keys[index], next_key = next_key, next_key + 1
        yield entries
