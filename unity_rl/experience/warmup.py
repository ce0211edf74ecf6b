"""Random actions for the first steps of a run."""

import logging
from pathlib import Path

import numpy as np

from unity_rl.bridge.demonstrations import names_recordings
from unity_rl.experience.action_table import ActionTable, read_action_table
from unity_rl.experience.noise import advance_ou, random_allowed
from unity_rl.experience.recordings import Recordings
from unity_rl.settings.exploration import WarmupSettings
from unity_rl.settings.parts import RecordingSettings
from unity_rl.steps import Actions, Spec

logger = logging.getLogger(__name__)


class Warmup:
    def __init__(
        self, spec: Spec, settings: WarmupSettings, seed: int, recordings: Recordings | None = None
    ) -> None:
        self.steps = self.remaining = 0 if settings.distribution == "policy" else settings.steps
        self._spec = spec
        self._settings = settings
        self.random = np.random.default_rng(seed)
        self._table = None
        if settings.table and self.steps:
            table = _read_table(settings.table, spec, recordings or Recordings())
            self._table = table.for_actions(spec, settings.table_columns)
            supplied = set(self._table[0]) >= set(range(spec.continuous_actions))
            if supplied and settings.distribution != "uniform":
                logger.warning("warmup.distribution has no effect: the table gives every action.")

    def act(self, forbidden: np.ndarray, noise: np.ndarray, slots: np.ndarray) -> Actions:
        """Actions for the first of ``slots``, as many as there are steps left.

        ``noise`` is [all slots, actions]. It is advanced in place, and the tracker zeroes it for
        each new episode.
        """
        settings = self._settings
        slots, forbidden = slots[: self.remaining], forbidden[: self.remaining]
        self.remaining -= len(slots)
        shape = (len(slots), self._spec.continuous_actions)
        if settings.distribution == "uniform":
            continuous = self.random.uniform(-1, 1, shape)
        else:
            continuous = self.random.normal(0, settings.gaussian_sigma, shape).clip(-1, 1)
        discrete = random_allowed(forbidden, self._spec.discrete_branches, self.random)
        if self._table:
            self._draw_from_table(*self._table, continuous, discrete, forbidden)
        if settings.ou_sigma:
            kicks = self.random.normal(0, settings.ou_sigma, shape)
            continuous += advance_ou(noise, slots, kicks, settings.ou_theta)
        return Actions(continuous.clip(-1, 1).astype(np.float32), discrete)

    def _draw_from_table(
        self,
        actions: list[int],
        table: np.ndarray,
        continuous: np.ndarray,
        discrete: np.ndarray,
        forbidden: np.ndarray,
    ) -> None:
        drawn = table[self.random.integers(len(table), size=len(continuous))]
        for action, values in zip(actions, drawn.T, strict=True):
            branch = action - self._spec.continuous_actions
            if branch < 0:
                continuous[:, action] = values
                continue
            columns = self._spec.branch_starts[branch] + values.astype(int)
            allowed = ~forbidden[np.arange(len(values)), columns]
            discrete[allowed, branch] = values[allowed]


def _read_table(name: str, spec: Spec, recordings: Recordings) -> ActionTable:
    if not names_recordings(name):
        return read_action_table(name)
    steps = recordings.load(RecordingSettings(path=name), spec).steps
    cells = np.hstack([steps.continuous_actions, steps.discrete_actions])
    return ActionTable(Path(name), [], cells, range(len(cells)))
