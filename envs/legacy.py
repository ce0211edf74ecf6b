"""The player's side of API-4, the protocol of ML-Agents 0.4 and of Udacity's builds."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from .messages import OK, ProtocolError, picture
from .scene import Scene
from .settings import Parameters, seeded_generator
from .wire import Fields, field, floats

EXCHANGE_METHOD = "/communicator_objects.UnityToExternal/Exchange"
_RESET, _QUIT = 1, 2
_CONTINUOUS, _EXTERNAL = 1, 2
_FIRST_ID = -1000  # ids are the engine's own, which are often negative

log = logging.getLogger(__name__)


class LegacyPlayer:
    """An agent that is done goes on until its next decision. There it is reset, and says so."""

    def __init__(
        self, scene_type: type[Scene], agents: int, exchange: Callable[[bytes], bytes]
    ) -> None:
        self._scene_type = scene_type
        self._behavior = scene_type.behavior
        self._brain = self._behavior.name.partition("?")[0] + "Brain"
        self._exchange = exchange
        self._parameters = Parameters(self._behavior.parameters)
        self._ticks = np.zeros(agents, int)
        self._rewards = np.zeros(agents)
        self._done, self._truncated = np.zeros((2, agents), bool)

    def run(self) -> None:
        reply = self._call(field(2, self._greeting()))
        if reply is None:
            return
        seed = reply.message(2).integer(1)
        log.info("seed: %d", seed)
        self._scene = self._scene_type(len(self._ticks), seeded_generator(seed), self._parameters)
        reply = self._call(None)
        while reply is not None:
            if 1 not in reply:
                raise ProtocolError("the trainer's reply has no rl_input")
            orders = reply.message(1)
            if orders.integer(4) == _QUIT:
                break
            if orders.integer(4) == _RESET:
                self._reset(orders)
            else:
                self._play(self._read_actions(orders))
            reply = self._call(field(1, self._report()))
        log.info("closed by the trainer")

    def _greeting(self) -> bytes:
        behavior = self._behavior
        if len(behavior.discrete_branches) + bool(behavior.continuous_actions) != 1:
            raise ProtocolError("API-4 has continuous actions, or one discrete branch")
        scene = self._scene_type(1, np.random.default_rng(0), self._parameters)
        scene.reset(np.arange(1))
        cameras, vectors = _split(scene.observe())
        brain = field(1, vectors.shape[1]) + field(2, 1)
        brain += field(3, behavior.continuous_actions or behavior.discrete_branches[0])
        for camera in cameras:
            brain += field(4, field(1, camera.shape[3]) + field(2, camera.shape[2]))
        brain += field(6, _CONTINUOUS * bool(behavior.continuous_actions)) + field(7, _CONTINUOUS)
        brain += field(8, self._brain) + field(9, _EXTERNAL)
        parameters = b"".join(field(1, field(1, name)) for name in behavior.parameters)
        return field(1, "Academy") + field(2, "API-4") + field(5, brain) + field(6, parameters)

    def _reset(self, orders: Fields) -> None:
        log.info("reset, %s", "training" if orders.integer(3) else "at normal speed")
        for entry in orders.message(2).messages(1):
            value = float(entry.reals(2).sum())
            self._parameters.set(
                entry.content(1).decode(), functools.partial(float, value), f"{value:g}"
            )
        self._scene.reset(np.arange(len(self._ticks)))
        self._ticks[:] = self._rewards[:] = self._done[:] = self._truncated[:] = 0

    def _read_actions(self, orders: Fields) -> np.ndarray:
        lists = {each.content(1).decode(): each.message(2) for each in orders.messages(1)}
        rows = [each.reals(1) for each in lists.get(self._brain, Fields(b"")).messages(1)]
        size = self._behavior.continuous_actions or 1
        if [len(row) for row in rows] != [size] * len(self._ticks):
            raise ProtocolError(f"expected {len(self._ticks)} actions, done agents' included")
        return np.array(rows, float)

    def _play(self, actions: np.ndarray) -> None:
        self._rewards[:] = self._done[:] = self._truncated[:] = 0
        for _ in range(self._behavior.decision_period):
            if outcome := self._scene.act(actions):
                self._rewards[~self._done] = outcome.rewards[~self._done]
                self._done |= outcome.ended
            # The limit is checked before the count goes up, so 1,000 decisions end on step 1,001.
            self._truncated |= (self._ticks >= self._behavior.max_step) & ~self._done
            self._done |= self._truncated
            self._ticks += 1
            self._rewards += self._scene.simulate()
        if self._done.any():
            self._scene.reset(np.flatnonzero(self._done))
            self._ticks[self._done] = 0

    def _report(self) -> bytes:
        cameras, vectors = _split(self._scene.observe())
        entries = b"".join(
            field(
                1,
                field(1, floats(vectors[agent]))
                + b"".join(field(2, picture(camera[agent], "JPEG")) for camera in cameras)
                + field(7, float(self._rewards[agent]))
                + field(8, int(self._done[agent]))
                + field(9, int(self._truncated[agent]))
                + field(10, _FIRST_ID - 2 * agent),
            )
            for agent in range(len(self._ticks))
        )
        return field(2, field(1, self._brain) + field(2, entries))

    def _call(self, output: bytes | None) -> Fields | None:
        """The reply's input, or None if the trainer has closed the session."""
        request = field(1, field(1, OK)) + (b"" if output is None else field(2, output))
        reply = Fields(self._exchange(request))
        return reply.message(3) if reply.message(1).integer(1) == OK else None


def _split(sensors: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """The cameras, and all the other sensors as one vector."""
    vectors = [sensor for sensor in sensors if sensor.ndim == 2]
    cameras = [sensor for sensor in sensors if sensor.ndim == 4]
    return cameras, np.hstack([np.empty((len(sensors[0]), 0)), *vectors])
