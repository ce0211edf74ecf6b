"""One legacy brain's entries, as the steps that a present-day player would have sent."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from unity_rl.bridge.entries import MalformedEntryError, check_actions
from unity_rl.bridge.images import BadImageError, decode_picture
from unity_rl.steps import Sensor, Spec, Steps, agent_keys

_SPARE_REMEMBERED = 1024


class BrainReader:
    def __init__(self, brain: Any, first_entry: Any, worker: int, stream: int) -> None:
        sensors = [
            Sensor(f"Camera{number}", (1 if each.is_grey else 3, each.height, each.width), "uint8")
            for number, each in enumerate(brain.cameras)
        ]
        if size := len(first_entry.vector):
            stacks = max(brain.stacks, 1)
            stacking = f"StackingSensor_size{stacks}_" if stacks > 1 else ""  # as named today
            sensors.append(Sensor(f"{stacking}VectorSensor_size{size // stacks}", (size,)))
        sizes = tuple(brain.action_sizes)
        if min(sizes, default=0) < 0:
            raise MalformedEntryError(f"it announced the action sizes {list(sizes)}")
        actions = (sum(sizes), ()) if brain.is_continuous else (0, sizes)
        self.spec = Spec(tuple(sensors), *actions)
        check_actions(brain.name, self.spec)
        self._worker, self._stream = worker, stream
        self._previous: dict[int, tuple[Steps, int]] = {}  # each id's last entry

    def read(self, entries: Sequence[Any], scene_ended: bool) -> Steps:
        """A done entry joins an episode's last reward to the next one's first observation.

        It becomes an ending and a decision. The true final observation is lost, so the ending
        gets the one before. When the whole scene ends there are no decisions: a reset follows.
        """
        sent = self._decode(entries)
        ids, done = sent.keys.tolist(), sent.ended
        if scene_ended:
            rows = np.arange(len(sent))
            steps = dataclasses.replace(
                sent[rows], ended=np.ones(len(sent), bool), truncated=sent.truncated | ~done
            )
        else:
            rows = np.repeat(np.arange(len(sent)), 1 + done)
            steps, restarts = sent[rows], np.flatnonzero(np.diff(rows) == 0) + 1
            steps.ended[restarts] = steps.truncated[restarts] = False
            steps.rewards[restarts] = 0
        for row in np.flatnonzero(steps.ended & done[rows]):
            earlier, earlier_row = self._previous.get(ids[rows[row]], (sent, rows[row]))
            for sensor, before in zip(steps.observations, earlier.observations, strict=True):
                sensor[row] = before[earlier_row]
        steps.forbidden[steps.ended] = False
        steps.keys[:] = agent_keys(self._worker, self._stream, steps.keys)

        if len(self._previous) > len(ids) + _SPARE_REMEMBERED:  # destroyed agents say no goodbye
            self._previous.clear()
        self._previous.update((key, (sent, row)) for row, key in enumerate(ids))
        return steps

    def _decode(self, entries: Sequence[Any]) -> Steps:
        spec, count = self.spec, len(entries)
        cameras = [sensor for sensor in spec.sensors if sensor.is_image]
        size = sum(sensor.size for sensor in spec.sensors if not sensor.is_image)
        forbidden = np.zeros((count, sum(spec.discrete_branches)), bool)
        for row, entry in enumerate(entries):
            if (len(entry.vector), len(entry.images)) != (size, len(cameras)):
                raise MalformedEntryError(
                    f"agent {entry.id} sent {len(entry.vector)} values and {len(entry.images)} "
                    f"images, but the brain has {spec}"
                )
            if entry.forbidden and len(entry.forbidden) == forbidden.shape[1]:
                forbidden[row] = entry.forbidden
        try:
            observations = [
                np.stack([decode_picture(entry.images[number], each.shape) for entry in entries])
                for number, each in enumerate(cameras)
            ]
        except BadImageError as error:
            raise MalformedEntryError(f"a camera cannot be read: {error}") from error
        if size:
            observations.append(np.array([entry.vector[:] for entry in entries], np.float32))
        return Steps(
            keys=np.array([entry.id for entry in entries], np.int64),
            observations=tuple(observations),
            rewards=np.array([entry.reward for entry in entries], np.float32),
            ended=np.array([entry.done for entry in entries]),
            truncated=np.array([entry.done and entry.max_step_reached for entry in entries]),
            forbidden=forbidden,
            group_ids=np.zeros(count, np.int32),
            group_rewards=np.zeros(count, np.float32),
        )
