"""Running statistics that bring observations to unit scale, and that find outliers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Values are counted by batch, since one broken physics step can reach every agent at once.
REPEATS = 3
FIRST_BATCHES = 2 * REPEATS - 1  # the fewest in which the lowest cannot lie above the highest
NORMALIZER_BATCHES = 16  # normalisers take a rollout or a recording in so many parts
BACKGROUND_BATCHES = 200
_BACKGROUND_ROWS = 16  # of each batch
_OUTLIER_RATIO = 100.0
# An outlier beyond this is taken for a fault however often it comes back, until such values add up
# to so many whole batches.
_HUGE, _HUGE_BATCHES = 1e6, 50

LINEAR_RANGE = 5.0  # in deviations
LARGEST_INPUT = 1e9  # where nothing else bounds one, so that no sum overflows
_CLIP = 100.0
_CLIP_OVER_LARGEST = 10.0  # for values that are not standardised
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_SMALLEST_DEVIATION = 1e-30
_ROUNDING = 2.0**-20  # 8 to 16 steps of a float32
_LARGEST_RESIDUE = 1e-4
_COUNT_BEFORE_LIMITING = 100
# However long an input was constant, that counts as so many rows. Its first change is then about
# LINEAR_RANGE deviations, and its statistics are soon those of the lesson in which it varies.
_ROWS_OF_A_CONSTANT = LINEAR_RANGE**2
_MADE_UP_ROW = np.array([[1.0], [0.0], [1.0]])  # the moments with which mlagents-learn starts


class Outlier(NamedTuple):
    column: int
    value: float


class RecurringRange:
    """For each column, the lowest and the highest value that ``REPEATS`` batches have reached.

    The first batches have no past, so the range is the median of their lows and of their highs.
    """

    def __init__(self, size: int) -> None:
        self.batches = 0
        self.low = self.high = np.zeros(size)
        # [up to REPEATS, columns], the most extreme first
        self._lows = self._highs = np.zeros((0, size))
        self._huge_batches = np.zeros(size)

    @property
    def is_known(self) -> bool:
        return self.batches >= FIRST_BATCHES

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(self.high, -self.low)

    def update(self, values: np.ndarray) -> Outlier | None:
        """``values`` is [rows, columns]. Returns one that is far outside the range, if any is."""
        lows, highs = values.min(axis=0), values.max(axis=0)
        was_known = self.is_known
        self.batches += 1
        if not was_known:
            self._add(lows, highs)
            return self._find_outlier(self._lows[0], self._highs[0]) if self.is_known else None
        if not ((lows < self.low) | (highs > self.high)).any():
            return None
        if outlier := self._find_outlier(lows, highs):
            is_huge = np.abs(values) > np.maximum(_OUTLIER_RATIO * self.largest, _HUGE)
            self._huge_batches += is_huge.mean(axis=0)
            values = np.where(is_huge & (self._huge_batches < _HUGE_BATCHES), self.low, values)
            lows, highs = values.min(axis=0), values.max(axis=0)
        self._add(lows, highs)
        return outlier

    def start_columns(self, columns: np.ndarray, values: np.ndarray) -> None:
        """Those columns are new, so their range is that of this batch."""
        lows, highs = self._lows.copy(), self._highs.copy()
        lows[:, columns], highs[:, columns] = values[:, columns].min(0), values[:, columns].max(0)
        self._set(lows, highs)

    def multiply(self, factor: float) -> None:
        self._set(self._lows * factor, self._highs * factor)

    def state_dict(self) -> dict[str, Any]:
        return {
            "batches": self.batches,
            "lows": torch.tensor(self._lows),
            "highs": torch.tensor(self._highs),
            "huge_batches": torch.tensor(self._huge_batches),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches = state["batches"]
        self._huge_batches = state["huge_batches"].numpy().copy()
        self._set(state["lows"].numpy(), state["highs"].numpy())

    def _add(self, lows: np.ndarray, highs: np.ndarray) -> None:
        self._set(
            np.sort(np.vstack([self._lows, lows]), axis=0)[:REPEATS],
            -np.sort(-np.vstack([self._highs, highs]), axis=0)[:REPEATS],
        )

    def _set(self, lows: np.ndarray, highs: np.ndarray) -> None:
        self._lows, self._highs = lows, highs
        if self.batches:
            rank = (min(self.batches, FIRST_BATCHES) - 1) // 2
            self.low, self.high = lows[rank], highs[rank]

    def _find_outlier(self, lows: np.ndarray, highs: np.ndarray) -> Outlier | None:
        # The 1 spares a flag or a reward that has been 0 until now.
        is_outlier = np.maximum(highs, -lows) > _OUTLIER_RATIO * np.maximum(self.largest, 1)
        if not is_outlier.any():
            return None
        column = int(is_outlier.argmax())
        return Outlier(column, float(max(lows[column], highs[column], key=abs)))


class ObservationNormalizer(nn.Module):
    """Joins the sensors into one vector and, if enabled, standardises each of its values.

    With z = (x − mean) · scale, the result is z within ±5, and ±5 (1 + ln(|z| / 5)) from there to
    ``clip``, so that rare readings stay apart. A ``clip`` of 5 is thus a plain clip. An input that
    has never varied has a ``scale`` of 0. There is no fixed epsilon, which would flatten
    small-scale observations.

    If it is not enabled, x itself is clipped, at a ``clip`` well beyond any value that recurs.
    """

    mean: Tensor
    scale: Tensor
    clip: Tensor

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("clip", torch.tensor(_CLIP))
        self._range = RecurringRange(size)
        self._is_constant = np.zeros(size, bool)
        self._moments = np.zeros((3, size))  # counts, means, and sums of squared distances
        self._first_batches: list[np.ndarray] = []
        self._added: np.ndarray | None = None  # columns that the scene gained, until they are seen

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        flat = [sensor.flatten(1) for sensor in observations]
        joined = flat[0] if len(flat) == 1 else torch.cat(flat, dim=1)  # [batch, size]
        if not self.enabled:
            return joined.clamp(-self.clip, self.clip)
        scaled = (joined - self.mean) * self.scale
        linear = scaled.clamp(-LINEAR_RANGE, LINEAR_RANGE)
        excess = scaled.abs().clamp(min=LINEAR_RANGE).minimum(self.clip) / LINEAR_RANGE
        return torch.addcmul(linear, linear, excess.log())

    def update(self, observations: Sequence[np.ndarray]) -> Outlier | None:
        """Count one batch. A value outside the recurring range counts as that range's edge."""
        count = len(observations[0])
        if count == 0:
            return None
        flat = [sensor.reshape(count, sensor.size // count) for sensor in observations]
        values = np.concatenate(flat, axis=1, dtype=np.float64)
        earlier_high = self._range.high
        if self._added is not None:
            self._range.start_columns(self._added, values)
            self._added = None
        outlier = self._range.update(values)
        if self._range.high is not earlier_high:
            self._follow_range()
        if not self.enabled:
            return outlier

        if self._range.batches <= FIRST_BATCHES:  # count them again, to take a stray value back
            self._first_batches.append(values)
            values = np.concatenate(self._first_batches)
            self._moments[:] = self._first_moments()
            if self._range.is_known:
                self._first_batches = []
        self._add(values)
        self._follow_moments()
        return outlier

    def _first_moments(self) -> np.ndarray | float:
        return 0

    def _follow_moments(self) -> None:
        counts, means, squares = self._moments
        varies = ~self._is_constant
        deviations = np.maximum(np.sqrt(squares / counts), _SMALLEST_DEVIATION)
        # Rounded here, since Apple's GPU takes no float64.
        self.mean.copy_(torch.from_numpy(means * varies).float())  # or x − mean could overflow
        self.scale.copy_(torch.from_numpy(varies / deviations).float())

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "range": self._range.state_dict(),
            "moments": torch.tensor(self._moments),
            "first_batches": [torch.tensor(batch) for batch in self._first_batches],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._range.load_state_dict(state["range"])
        self._is_constant = _differ_by_rounding(self._range.low, self._range.high)
        self._moments = state["moments"].numpy().copy()
        self._first_batches = [batch.numpy() for batch in state["first_batches"]]
        is_new = self._moments[0] <= 1
        self._added = np.flatnonzero(is_new) if is_new.any() and not is_new.all() else None

    def _follow_range(self) -> None:
        if self.enabled:
            self._is_constant = _differ_by_rounding(self._range.low, self._range.high)
        elif self._range.is_known:  # one clip serves all, since the first layer mixes them
            largest = _CLIP_OVER_LARGEST * self._range.largest.max(initial=0)
            self.clip.fill_(min(max(largest, _CLIP), _LARGEST_FLOAT))

    def _add(self, values: np.ndarray) -> None:
        """Welford's update for a batch, in float64. Only distances from the mean are squared, so a
        large offset costs no precision."""
        counts, means, squares = self._moments
        # Nor may one value more than double a variance, so a short burst does not flatten an input.
        limits = np.where(counts >= _COUNT_BEFORE_LIMITING, np.sqrt(squares), np.inf)
        np.minimum(values, np.minimum(self._range.high, means + limits), out=values)
        np.maximum(values, np.maximum(self._range.low, means - limits), out=values)
        batch_means = values.sum(axis=0) / len(values)
        values -= batch_means
        shifts, shares = batch_means - means, len(values) / (counts + len(values))
        squares += (values * values).sum(axis=0) + shifts * shifts * counts * shares
        means += shifts * shares
        counts += len(values)
        np.minimum(counts, _ROWS_OF_A_CONSTANT, out=counts, where=self._is_constant)


class MLAgentsNormalizer(ObservationNormalizer):
    """As in mlagents-learn: z is clipped at ±5, and no input is ever taken for a constant.

    Its moments start from one made-up row, or from those of a checkpoint, and rows add to them.
    If it is not enabled, x is clipped only to keep the layers after it finite.
    """

    def __init__(self, size: int, enabled: bool) -> None:
        super().__init__(size, enabled)
        self.clip.fill_(LINEAR_RANGE if enabled else LARGEST_INPUT)
        self.start_from(_MADE_UP_ROW.repeat(size, axis=1))

    def start_from(self, moments: np.ndarray) -> None:
        """[3, size]: each column's count, mean, and sum of squared distances from the mean."""
        self._start, self._moments = moments.copy(), moments.copy()
        self._range, self._first_batches = RecurringRange(moments.shape[1]), []
        self._follow_moments()

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        values = torch.cat([sensor.flatten(1) for sensor in observations], dim=1)
        if self.enabled:
            values = (values - self.mean) * self.scale
        return values.clamp(-self.clip, self.clip)

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"start": torch.tensor(self._start)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._is_constant[:] = False
        self._start = state["start"].numpy().copy()
        for moments in self._start, self._moments:
            moments[:, moments[0] == 0] = _MADE_UP_ROW

    def _first_moments(self) -> np.ndarray:
        return self._start

    def _follow_range(self) -> None:
        """Neither its clip nor its scale depends on the range."""


class Background(nn.Module):
    """The mean of a sensor's first images, which then stays as it is."""

    image: Tensor
    counts: Tensor  # by pixel, so that only what a changed sensor has gained is counted afresh
    is_used: Tensor  # 0 for weights of checkpoint format 4, which were trained without one

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("image", torch.zeros(shape))
        self.register_buffer("counts", torch.zeros(shape, dtype=torch.uint8))
        self.register_buffer("is_used", torch.ones(()))

    def update(self, images: np.ndarray) -> None:
        """Count one batch, of bytes or floats."""
        if not len(images) or self.counts.min() == BACKGROUND_BATCHES:
            return
        some = images[:: math.ceil(len(images) / _BACKGROUND_ROWS)]
        # Floats are clipped, since a stray value would stay in the mean for good.
        some = some / 255 if some.dtype == np.uint8 else some.clip(-1, 1)
        is_open = self.counts < BACKGROUND_BATCHES
        self.counts += is_open
        mean = torch.from_numpy(some.mean(axis=0)).float().to(self.image.device)
        self.image.lerp_(mean, is_open / self.counts)


def _differ_by_rounding(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    ends = np.stack([low, high])
    sizes = np.abs(ends).max(axis=0)
    # What is left when two nearly equal floats are subtracted is tiny and has only a few binary
    # digits, such as 2^−24. A value that is really that small uses all 24.
    is_residue = (np.frexp(ends)[0] * 32 % 1 == 0).all(axis=0) & (sizes < _LARGEST_RESIDUE)
    return is_residue | (high - low <= _ROUNDING * sizes)
