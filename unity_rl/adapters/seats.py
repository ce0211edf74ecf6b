"""One player's agents in fixed places, stepped from one shared decision to the next."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from unity_rl.adapters.masking import MaskEnforcer
from unity_rl.errors import InputError
from unity_rl.experience.idle import IdlePolicy
from unity_rl.pools.base import EnvPool
from unity_rl.steps import Actions, Steps


@dataclass(eq=False)
class Seat:
    """Held by one agent, or by the next to appear once that one's episode has ended."""

    behavior: str
    key: int
    observations: list[np.ndarray] = field(default_factory=list)  # per sensor
    forbidden: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    is_open: bool = False  # an episode is under way
    rests: bool = False  # until the next reset it acts idly, and is not waited for
    length: int = 0  # of that episode, in decisions
    # Of the last step:
    reward: float = 0.0  # its own and its group's
    final: list[np.ndarray] | None = None  # the last observations, if its episode ended
    final_forbidden: np.ndarray | None = None  # and the mask that goes with them
    truncated: bool = False

    @property
    def outcome(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The observations and mask that its last action led to, not those of a new episode."""
        if self.final is None or self.final_forbidden is None:
            return self.observations, self.forbidden
        return self.final, self.final_forbidden


class Table:
    def __init__(
        self,
        pool: EnvPool,
        behaviors: Collection[str] | None,
        rests: bool,
        masks: MaskEnforcer,
        max_episode_steps: int | None,
    ) -> None:
        """Other behaviours act idly. If it ``rests``, a seat plays one episode for each reset."""
        self.pool = pool
        self.seats: list[Seat] = []
        self.relaunches = 0  # after a failure, or for graphics
        self._masks = masks
        self._max_episode_steps = max_episode_steps
        self._behaviors = behaviors
        self._rests = rests
        self._is_beginning = True
        self._asked: dict[str, tuple[np.ndarray, list[Seat | None]]] = {}  # with their masks

    def reset(self) -> None:
        self.pool.reset()
        self._is_beginning = True
        for seat in self.seats:
            seat.is_open, seat.rests, seat.final = False, False, None

    def step(self, actions: Mapping[str, tuple[Actions, Mapping[Seat, int]]]) -> None:
        """For each behaviour, a batch of actions and the row of each seat in it."""
        for seat in self.seats:
            seat.reward, seat.final, seat.truncated = 0.0, None, False
        self._answer(actions)

    def listen(self) -> bool:
        """Take one message. Returns whether the step is over; if not, the player goes on."""
        batches = self.pool.recv()
        if self.pool.take_lost_workers():
            self.relaunches += 1
            for seat in self.seats:
                self._end(seat, seat.observations, seat.forbidden, truncated=True)
        self._asked = {name: self._read(name, steps) for name, steps in batches.items()}
        deciding = {seat for _, seats in self._asked.values() for seat in seats if seat}
        awaited = [seat for seat in self.seats if not seat.rests]
        if self.seats and deciding.issuperset(awaited):
            self._is_beginning = False
            return True
        if not deciding.isdisjoint(awaited):
            missing = Counter(seat.behavior for seat in awaited if seat not in deciding)
            name, count = missing.most_common(1)[0]
            raise not_in_lockstep(f"{count} of '{name}' did not decide when the others did")
        self._answer({})
        return False

    def _read(self, name: str, steps: Steps) -> tuple[np.ndarray, list[Seat | None]]:
        forbidden = steps.forbidden[~steps.ended]
        if self._behaviors is not None and name not in self._behaviors:
            return forbidden, [None] * len(forbidden)
        keys, ended = steps.keys.tolist(), steps.ended.tolist()
        deciding = {key for key, is_ending in zip(keys, ended, strict=True) if not is_ending}
        if self._is_beginning and not any(seat.behavior == name for seat in self.seats):
            self.seats += (Seat(name, key) for key in sorted(deciding))
        seat_of = {seat.key: seat for seat in self.seats if seat.behavior == name}
        rewards = (steps.rewards + steps.group_rewards).tolist()
        asking: list[Seat | None] = []
        for row, key in enumerate(keys):
            seat, seen = seat_of.get(key), [sensor[row] for sensor in steps.observations]
            if seat and seat.is_open:  # an episode's first reward was not earned by any action
                seat.reward += rewards[row]
            if ended[row]:
                if seat:
                    has_mask = steps.has_final_mask is not None and steps.has_final_mask[row]
                    mask = steps.forbidden[row] if has_mask else seat.forbidden
                    self._end(seat, seen, mask, bool(steps.truncated[row]))
                    asking = [None if each is seat else each for each in asking]
                continue
            seat = seat or self._seat_newcomer(name, key, seat_of, deciding)
            seat.observations, seat.forbidden = seen, steps.forbidden[row]
            seat.length = seat.length + 1 if seat.is_open else 0
            if seat.length == self._max_episode_steps:  # it goes on from here, in a new episode
                self._end(seat, seen, seat.forbidden, truncated=True)
                seat.length = 0
            seat.is_open = not seat.rests
            asking.append(seat)
        return forbidden, asking

    def _seat_newcomer(
        self, name: str, key: int, seat_of: dict[int, Seat], deciding: set[int]
    ) -> Seat:
        for seat in self.seats:
            if seat.behavior == name and not seat.is_open and seat.key not in deciding:
                del seat_of[seat.key]
                seat.key, seat_of[key] = key, seat
                return seat
        raise not_in_lockstep(
            f"another agent of '{name}' has joined those that were there at first"
        )

    def _end(
        self, seat: Seat, observations: list[np.ndarray], forbidden: np.ndarray, truncated: bool
    ) -> None:
        if seat.is_open and seat.final is None:
            seat.final, seat.truncated, seat.rests = observations, truncated, self._rests
            seat.final_forbidden = forbidden
        seat.is_open = False

    def _answer(self, chosen: Mapping[str, tuple[Actions, Mapping[Seat, int]]]) -> None:
        answers = {}
        for name, (forbidden, seats) in self._asked.items():
            answers[name] = IdlePolicy(self.pool.specs[name]).act((), forbidden, explore=False)
            if name in chosen:
                actions, rows = chosen[name]
                pairs = [(at, rows[seat]) for at, seat in enumerate(seats) if seat and seat in rows]
                places, sources = np.array(pairs, int).reshape(-1, 2).T
                answers[name][places] = actions[sources]
                self._masks.enforce(answers[name], forbidden, self.pool.specs[name], name)
        self.pool.send(answers)


def not_in_lockstep(reason: str) -> InputError:
    return InputError(
        f"The scene's agents cannot be put in lockstep: {reason}. This adapter needs a fixed set "
        "of agents that decide together. Give them one decision period, or use "
        "unity_rl.adapters.Pool, which takes agents as they come."
    )
