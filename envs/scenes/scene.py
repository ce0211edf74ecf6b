"""What every example scene has: areas of agents, run in the order of Unity's Academy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..settings import Parameters
from .physics import TICK
from .sensors import Sensor
from .world import World


class Entries(NamedTuple):
    """Agents that ask for a decision, or whose episodes have ended. One row is one agent."""

    agents: np.ndarray  # area × agents in an area + agent
    ids: np.ndarray
    observations: list[np.ndarray]
    rewards: np.ndarray
    group_rewards: np.ndarray
    forbidden: np.ndarray | None
    done: bool
    interrupted: bool


class ExampleScene(ABC):
    """A scene sets the values below, and writes ``build``, ``reset``, ``act`` and ``react``.

    Its arrays are [areas, agents, ...]. It adds to ``rewards`` or sets them, as AddReward and
    SetReward do, and likewise ``group_rewards``, for each member of the group.
    """

    name: str  # of the behaviour
    default_areas: int
    decision_period: int  # ticks
    max_step: int  # ticks; an area that reaches it is interrupted
    branches: tuple[int, ...] = ()
    continuous_actions = 0
    teams: tuple[int, ...] = (0,)  # of each agent in an area
    team_names: tuple[str, ...] = ("",)  # each takes the place of {team} in its sensors' names
    has_groups = False  # if so, each team of each area is a group
    parameter_names: tuple[str, ...] = ()

    world: World  # a scene without physics makes none

    def __init__(self, areas: int, random: np.random.Generator, parameters: Parameters) -> None:
        self.areas, self.random, self._parameters = areas, random, parameters
        shape = areas, len(self.teams)
        self.rewards, self.group_rewards = np.zeros(shape), np.zeros(shape)
        self.steps = np.zeros(areas, int)  # ticks of each area's episode
        self.present = np.ones(shape, bool)
        self.continuous = np.zeros((*shape, self.continuous_actions))  # not clipped
        self.discrete = np.zeros((*shape, len(self.branches)), int)
        self.sensors = self.build()
        self._stacks = {
            index: np.zeros((self.present.size, *sensor.sent_shape), np.float32)
            for index, sensor in enumerate(self.sensors)
            if sensor.stack > 1
        }
        self._ids = np.arange(self.present.size).reshape(shape)
        self._queued: list[Entries] = []
        self._in_tick = False
        # Called just before the first area's agents observe, at an ending too.
        self.watcher: Callable[[], None] | None = None
        self.restart()

    @abstractmethod
    def build(self) -> Sequence[Sensor]:
        """Make the world, and return the sensors in Unity's order, which is by name."""

    @abstractmethod
    def reset(self, area: int) -> None:
        """Begin an episode (OnEpisodeBegin)."""

    @abstractmethod
    def act(self) -> None:
        """Apply ``discrete`` and ``continuous``, in every tick (OnActionReceived)."""

    def react(self) -> None:  # noqa: B027
        """Apply the rules to what touched in this tick's physics (OnCollisionEnter)."""

    def forbidden(self) -> np.ndarray | None:
        """[areas, agents, sum of branches] (WriteDiscreteActionMask)."""
        return None

    def top_view(self) -> tuple[Callable[[], np.ndarray], float]:
        """What draws the first area for someone who watches, and its pictures in a second."""
        from .drawing import TopView  # so that training does not load Pillow

        view = TopView(self.world, len(self.teams))
        return lambda: view.draw(self.shown_tags()), 1 / (TICK * self.decision_period)

    def shown_tags(self) -> dict[int, str]:
        """For bodies of the first area, a tag to draw in place of the one that sensors see."""
        return {}

    def parameter(self, name: str, default: float) -> float:
        return float(self._parameters.draw(name, default, 1)[0])

    def end_episode(self, area: int, interrupted: bool = False) -> None:
        """End it for all of the area's agents, and begin the next. Those that left come back."""
        self._queue(slice(area, area + 1), self.present[area], True, interrupted)
        self._begin_episode(area)

    def leave(self, area: int, agent: int) -> None:
        """Disable an agent and its body until the area's next episode, when it has a new id."""
        if self.present[area, agent]:
            # An agent that has not yet decided in this episode has none to end.
            if self.steps[area] > (self._ticks - 1) % self.decision_period:
                self._queue(slice(area, area + 1), np.arange(len(self.teams)) == agent, True)
            self.present[area, agent] = self.world.bodies["on"][area, agent] = False
            self.continuous[area, agent] = self.discrete[area, agent] = 0
            self._ids[area, agent] = self._ids.max() + 1

    def restart(self) -> None:
        """The trainer's reset. It ends no episode."""
        self._ticks = 0
        for area in range(self.areas):
            self._begin_episode(area)

    def advance(self) -> list[Entries]:
        """Play until there is something to tell the trainer. Decisions come last in the list."""
        while True:
            if self._in_tick:
                self._finish_tick()
            self._in_tick = True
            self.steps += 1
            if self._ticks % self.decision_period == 0:
                self._queue(slice(0, self.areas), self.present, False)
            self._ticks += 1
            if self._queued:
                entries, self._queued = self._queued, []
                return entries

    def decide(self, agents: np.ndarray, actions: np.ndarray) -> None:
        """Take [agents, continuous then discrete] actions, which repeat until the next."""
        count, continuous = self.present.size, self.continuous_actions
        if continuous:
            self.continuous.reshape(count, -1)[agents] = actions[:, :continuous]
        self.discrete.reshape(count, len(self.branches))[agents] = actions[:, continuous:]

    def _finish_tick(self) -> None:
        self.act()
        for area in (self.steps >= self.max_step).nonzero()[0].tolist():
            self.end_episode(area, interrupted=True)
        if hasattr(self, "world"):
            self.world.simulate()
        self.react()

    def _begin_episode(self, area: int) -> None:
        self.steps[area] = self.rewards[area] = self.group_rewards[area] = 0
        self.continuous[area] = self.discrete[area] = 0
        self.present[area] = True
        for stack in self._stacks.values():
            stack[area * len(self.teams) : (area + 1) * len(self.teams)] = 0
        self.reset(area)

    def _queue(
        self, areas: slice, chosen: np.ndarray, done: bool, interrupted: bool = False
    ) -> None:
        (rows,) = chosen.ravel().nonzero()
        if not rows.size:
            return
        if self.watcher and areas.start == 0:
            self.watcher()
        agents = rows + areas.start * len(self.teams)
        observations = []
        for index, sensor in enumerate(self.sensors):
            frames = sensor.read(areas).reshape(-1, *sensor.shape)
            frames = frames.copy() if len(frames) == len(rows) else frames[rows]
            if (stack := self._stacks.get(index)) is not None:
                frames = np.concatenate([stack[agents, sensor.shape[0] :], frames], axis=1)
                stack[agents] = frames
            observations.append(frames)
        forbidden = None if done else self.forbidden()
        if forbidden is not None:
            forbidden = forbidden.reshape(self.present.size, -1)[agents]
        rewards, group_rewards = self.rewards.ravel(), self.group_rewards.ravel()
        earned = rewards[agents], group_rewards[agents]
        rewards[agents] = group_rewards[agents] = 0
        ids = self._ids.ravel()[agents]
        self._queued.append(
            Entries(agents, ids, observations, *earned, forbidden, done, interrupted)
        )
