"""Scores as reports give them: episode n is every agent's own n-th episode, averaged."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from unity_rl.rollout.transitions import Episode, mean_without_outlier

Agent = tuple[int, int]  # its worker, and its number there
# An agent has left once the others have taken this many steps each since its last episode ended,
# or four times the longest episode.
_ABSENT_STEPS = 10_000
_KEPT_SCORES = 1000  # at least, so that a resumed run can be given a longer window


@dataclasses.dataclass(slots=True)
class EpisodeTotals:
    """Over the agents that have finished one episode number."""

    returns: float = 0.0
    agents: int = 0
    group_returns: float = 0.0
    members: int = 0
    in_warmup: bool = False
    counts: bool = True  # toward a target

    def add(self, own: float, of_group: float | None, in_warmup: bool, counts: bool) -> None:
        self.returns += own
        self.agents += 1
        if of_group is not None:
            self.group_returns += of_group
            self.members += 1
        self.in_warmup |= in_warmup
        self.counts &= counts

    @property
    def score(self) -> float:
        return self.returns / self.agents + self.group_returns / max(self.members, 1)


class TargetWindow:
    """Finds the first episode at which so many scores in a row average the target."""

    def __init__(self, target: float | None, size: int) -> None:
        self.target, self.size = target, size
        self.scores = deque[float](maxlen=max(size, _KEPT_SCORES))
        self.reached_at: int | None = None

    def add(self, episode: int, totals: EpisodeTotals) -> None:
        if not totals.counts:
            return self.restart()
        self.scores.append(totals.score)
        if self.reached_at is None and not totals.in_warmup and self.is_at_target:
            self.reached_at = episode

    def restart(self) -> None:
        self.scores.clear()
        self.reached_at = None

    @property
    def mean(self) -> float:
        return mean_without_outlier(itertools.islice(reversed(self.scores), self.size))

    @property
    def is_at_target(self) -> bool:
        if self.target is None or len(self.scores) < self.size:
            return False
        return self.mean >= self.target


class EpisodeScores:
    """Numbers one behaviour's episodes, and scores a number once every agent has finished it."""

    def __init__(self, window: TargetWindow, noise_free_worker: int | None = None) -> None:
        self.window = window
        self.numbers: dict[Agent, int] = {}  # of each agent's last episode
        self.completed = 0  # the last number that has its score
        self._noise_free_worker = noise_free_worker
        self._unfinished: dict[int, EpisodeTotals] = {}
        self._counts_from = self._longest = self._first_step = 0
        self._agents: dict[int, int] = {}  # how many each worker has had, in this launch
        self._last_steps: dict[Agent, int] = {}  # at which each last finished an episode
        self._slowest: Agent | None = None

    def note_agents(self, agents: Mapping[int, int]) -> None:
        self._agents |= agents

    def add(
        self, episodes: Sequence[Episode], step: int, is_last_lesson: bool = True
    ) -> list[tuple[int, bool]]:
        """Returns each one's number, and whether it counts toward a target."""
        numbered = []
        for episode in episodes:
            agent = episode.worker, episode.agent
            explores = episode.worker != self._noise_free_worker
            # One that joins late, or comes back, must not change scores that are settled.
            number = max(self.numbers.get(agent, 0), self.completed * explores) + 1
            self.numbers[agent], self._last_steps[agent] = number, step
            self._longest = max(self._longest, episode.length)
            counts = explores and is_last_lesson and number >= self._counts_from
            if explores:
                totals = self._unfinished.setdefault(number, EpisodeTotals())
                totals.add(episode.total_reward, episode.group_return, episode.in_warmup, counts)
            numbered.append((number, counts))
        while self.completed + 1 in self._unfinished and not self._awaits_an_agent(step):
            self.completed += 1
            self.window.add(self.completed, self._unfinished.pop(self.completed))
        return numbered

    def restart(self) -> None:
        """The game or its lesson has changed, so the episodes that have begun do not count."""
        self.window.restart()
        self._counts_from = max(self._unfinished, default=self.completed) + 2
        for totals in self._unfinished.values():
            totals.counts = False

    def state_dict(self) -> dict[str, Any]:
        window = self.window
        return {
            "numbers": [[*agent, number] for agent, number in self.numbers.items()],
            "completed": self.completed,
            "unfinished": {n: dataclasses.astuple(each) for n, each in self._unfinished.items()},
            "counts_from": self._counts_from,
            "longest": self._longest,
            "scores": list(window.scores),
            "target": [window.target, window.size],
            "reached_at": window.reached_at,
        }

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """The state is empty in a checkpoint of format 4, and in one of mlagents-learn."""
        self._first_step, window = step, self.window
        if not state:
            return
        self.numbers = {(worker, agent): number for worker, agent, number in state["numbers"]}
        self.completed, self._counts_from = state["completed"], state["counts_from"]
        self._unfinished = {n: EpisodeTotals(*each) for n, each in state["unfinished"].items()}
        self._longest = state["longest"]
        window.scores += state["scores"]
        if state["target"] == [window.target, window.size]:
            window.reached_at = state["reached_at"]

    def _awaits_an_agent(self, step: int) -> bool:
        patience = sum(self._agents.values()) * max(_ABSENT_STEPS, 4 * self._longest)

        def is_awaited(agent: Agent) -> bool:
            silence = step - self._last_steps.get(agent, self._first_step)
            return self.numbers.get(agent, 0) <= self.completed and silence < patience

        if not (self._slowest and is_awaited(self._slowest)):
            workers = self._agents.keys() - {self._noise_free_worker}
            agents = ((each, number) for each in workers for number in range(self._agents[each]))
            self._slowest = next(filter(is_awaited, agents), None)
        return self._slowest is not None
