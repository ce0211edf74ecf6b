"""Which saved models of a race are played, and what their scores say.

A run's *curve* has a point for each saved model that was played: its ``step``, its ``seconds`` from
launch, and its ``scores``. These are up to three evaluations, each on a seed of its own: a short
one, a full one, and a second full one that confirms the first.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

EPISODES = (20, 100, 100)  # of each evaluation
GROWTH = 1.08  # from the steps of one model that is played, to those of the next
NEAR_ERRORS = 2.5
NEAR_SHARE = 0.1  # of the way from the curve's lowest score to the target
FINALISTS = 3
AT_A_TIME = 4
SAFE_COUNT = 3

Point = dict[str, Any]
Curve = Sequence[Point]
# Adds evaluations, as [mean, standard error, episodes], until each point has so many
Play = Callable[[Curve, int], None]


def steps_to_play(saved: Iterable[int], interval: int) -> list[int]:
    """The last, and of the rest the same saves for any trainer, ever further apart."""
    *earlier, last = sorted(saved)
    chosen, wanted = [], 1
    for step in earlier:
        # mlagents-learn saves just before a multiple of the interval, and we just after.
        number = round(step / interval)
        if number >= wanted:
            chosen.append(step)
            wanted = math.ceil(number * GROWTH)
    return [*chosen, last]


def is_safely_past(returns: Sequence[Sequence[float]], score: float, interval: int) -> bool:
    """Whether training's logged (step, return) has stayed above it for some points and saves."""
    above = list(itertools.takewhile(lambda point: point[1] > score, reversed(returns)))
    return len(above) >= SAFE_COUNT and above[0][0] - above[-1][0] >= SAFE_COUNT * interval


def play_near(curve: Curve, target: float, play: Play) -> None:
    """Play the models near the target in full, in order, until one has reached it twice."""
    reach = NEAR_SHARE * (target - min(point["scores"][0][0] for point in curve))

    def is_near(point: Point) -> bool:
        mean, error, _ = point["scores"][0]
        return len(point["scores"]) == 1 and mean + max(NEAR_ERRORS * error, reach) >= target

    for point in curve:
        if is_near(point):  # the next one keeps a second core busy
            play([each for each in curve if is_near(each)][:2], 2)
        if len(point["scores"]) == 2 and point["scores"][1][0] >= target:
            play([point], 3)
        if len(point["scores"]) == 3 and confirmed_score(point) >= target:
            return


def play_until(curve: Curve, targets: Sequence[float], play: Play) -> Curve:
    """The models that were played: all until each target is reached, and then a few to plot."""
    for end in range(AT_A_TIME, len(curve) + AT_A_TIME, AT_A_TIME):
        play(curve[:end], 1)
        for target in targets:
            play_near(curve[:end], target, play)
        if all(first_to_reach(curve[:end], target) for target in targets):
            break
    play(curve[end:][::-AT_A_TIME], 1)
    return [point for point in curve if point["scores"]]


def play_finalists(curve: Curve, play: Play) -> None:
    """So that the run's best is known."""
    play(sorted(curve, key=mean_score)[-FINALISTS:], len(EPISODES))


def confirmed_score(point: Point) -> float:
    """The lower of its last two evaluations, so that a lucky one does not count."""
    return min(mean for mean, _, _ in point["scores"][-2:])


def mean_score(point: Point) -> float:
    means, _, counts = zip(*point["scores"], strict=True)
    return statistics.fmean(means, counts)


def best_score(curve: Curve) -> float:
    played = (point for point in curve if len(point["scores"]) == len(EPISODES))
    return max(map(confirmed_score, played), default=-math.inf)


def target_of(score: float | None, peer_curves: Sequence[Curve]) -> float | None:
    """The scene's score, or the best that the peer's median seed reached if that is lower."""
    if not peer_curves:
        return score
    reached = statistics.median_low(map(best_score, peer_curves))
    return reached if score is None else min(score, reached)


def first_to_reach(curve: Curve, target: float) -> Point | None:
    """Two evaluations must agree. If a model was deleted before the target was known, and has had
    only one, the next model's serves as the second."""
    for number, point in enumerate(curve):
        witnesses = curve[number : number + (2 if len(point["scores"]) == 1 else 1)]
        evaluations = sum(len(each["scores"]) for each in witnesses)
        if evaluations > 1 and min(map(confirmed_score, witnesses)) >= target:
            return point
    return None
