"""The end of training: playing the most promising policies, to choose the one to export."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from unity_rl.errors import StoppedError, UnityRLError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Episode
from unity_rl.runner.context import RunContext
from unity_rl.runner.episodes import EpisodeRunner, beside_training, whole_returns
from unity_rl.runner.scores import Score, Scores
from unity_rl.runner.selection import Selection, load_kept, load_policy
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.run import evaluation_seed
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.folder import EVALUATION_LOGS
from unity_rl.storage.ranking import Played, Shipped, highest_scoring, ranked, result_of, step_of
from unity_rl.types import Spec

if TYPE_CHECKING:
    from unity_rl.pools.gym import GymPool

logger = logging.getLogger(__name__)

SHARE_OF_THE_RUN, LEAST_SECONDS = 1 / 20, 5.0
_MOST_KEPT = 4
# Counts and not times, so that the same run ships the same policy unless time runs out.
_EPISODES, _MOST_EPISODES, _FEWEST_EPISODES = 20, 500, 5
_LEAST_STEPS, _SHARE_OF_STEPS = 2000, 1 / 200  # that each policy plays
# A policy that never fails, or is stuck, is scored as it stands after this many decisions, or four
# times training's longest episode.
_LEAST_EPISODE_LIMIT = 1000


class EvalTask(NamedTuple):
    """One behaviour's part in the evaluation."""

    last: Selection
    shipped: Shipped | None  # what an earlier launch chose
    episode_limit: int
    has_teams: bool


class _Result(NamedTuple):
    policy: Selection
    # By worker, and by place among that worker's episodes: equal keys began from the same seed.
    returns: dict[tuple[int, int], float]
    games: dict[tuple[int, int], tuple[int, int]]  # by the same keys
    cut_at: int | None  # decisions, if any episode had not ended by then

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns.values())

    @property
    def score(self) -> Score:
        return Score.of(list(self.returns.values()), self.games.values())

    def against(self, other: "_Result") -> Score:
        """The other's mean, plus how much better this one did in the episodes that both played."""
        shared = self.returns.keys() & other.returns.keys()
        if len(shared) < _FEWEST_EPISODES:
            return Score(other.mean)
        gains = [self.returns[key] - other.returns[key] for key in shared]
        gain = Score.of(gains, [self.games[key] for key in shared])
        return Score(other.mean + gain.mean, gain.error)

    def is_clearly_above(self, other: "_Result") -> bool:
        return self.against(other).is_clearly_above(Score(other.mean))


class _OutOfTimeError(Exception):
    pass


class FinalEvaluation:
    """Each policy gets a new player with the same seed, and so the same episodes. Where launches
    fail or take too long, training's players are reset instead."""

    def __init__(self, context: RunContext, run_seconds: float) -> None:
        settings = context.settings
        seconds = settings.final_evaluation_seconds
        if seconds is None:
            seconds = max(LEAST_SECONDS, SHARE_OF_THE_RUN * run_seconds)
        # Not the seed of eval, whose score must not be one that the policy was chosen for.
        self._seed = evaluation_seed(evaluation_seed(settings.seed))
        own = beside_training(settings, settings.worker_count, self._seed)
        engine = own.engine.model_copy(update={"monitor": False})
        self._settings = own.model_copy(update={"max_restarts": 0, "engine": engine})
        self._context = context
        self._training_pool = cast(EnvPool, context.pool) if context.options.ray is None else None
        # A second player would write to the same log, or pass the last port.
        has_log_file = "-logfile" in map(str.lower, own.env_args)
        self._can_launch = not has_log_file and (own.base_port or 0) < 2**16
        has_player = settings.kind != "editor" and (self._can_launch or self._training_pool)
        self.is_possible = bool(seconds and has_player)
        self._end = time.monotonic() + seconds
        self._launch_seconds = seconds / 4 if self._training_pool else seconds

    def choose(
        self, measured: Mapping[str, Selection], tasks: Mapping[str, EvalTask]
    ) -> dict[str, Selection]:
        """One behaviour at a time, since the others are part of its game. ``measured`` holds the
        choices that stored scores make, which stand unless play overturns them."""
        chosen = dict(measured)
        for number, (name, task) in enumerate(tasks.items()):
            results: list[_Result] = []
            is_complete = False
            deadline = _part_of(self._end, 1 / (len(tasks) - number))
            try:
                for policy in _candidates(task, measured[name], results):
                    count = len(results[0].returns) if results else None
                    policies = {**chosen, name: policy}
                    results.append(self._play(name, policies, task, count, deadline))
                is_complete = True
            except _OutOfTimeError:
                pass
            except StoppedError as stop:
                logger.info("%s The final evaluation ends here.", stop)
                break
            except Exception as error:  # whatever a user's environment raises, a model must ship
                logger.warning("The final evaluation ended early. %s", error)
            finally:
                chosen[name] = _best(task, measured[name], results, is_complete)
        return chosen

    def _play(
        self,
        name: str,
        policies: Mapping[str, Selection],
        task: EvalTask,
        count: int | None,
        deadline: float,
    ) -> _Result:
        """So many episodes. The first policy sets that number, and leaves time for the others."""

        def make_controller(behavior: str, spec: Spec) -> Controller | None:
            if behavior not in policies:
                return None
            checkpoint = policies[behavior].checkpoint
            draws, places = policies[behavior].actions == "sampled", checkpoint.spec.sensor_places
            return Controller(load_policy(checkpoint), draws, sensor_places=places)

        def make_runner(pool: EnvPool) -> EpisodeRunner:
            return EpisodeRunner(
                pool, make_controller, {name: count or _MOST_EPISODES}, task.episode_limit
            )

        steps = max(_LEAST_STEPS, _SHARE_OF_STEPS * task.last.last_step)
        soon = _part_of(deadline, 1 / 2 if count else 1 / 4)
        episodes: list[Episode] = []
        with self._started(make_runner, deadline) as runner:
            for collected in runner.exchanges():
                if name in collected and collected[name].scored:
                    episodes = runner.episodes()[name]
                    is_enough = len(episodes) >= _EPISODES and not count
                    if is_enough and sum(each.length for each in episodes) >= steps:
                        break
                if len(episodes) >= _FEWEST_EPISODES and time.monotonic() > soon:
                    break
                self._check(deadline)
        if len(episodes) < _FEWEST_EPISODES:  # the behaviour has left the scene
            raise _OutOfTimeError
        cut_at = task.episode_limit if any(each.was_cut for each in episodes) else None
        keys = list(_places(episodes))
        returns = dict(zip(keys, whole_returns(episodes), strict=True))
        games = {key: each.game for key, each in zip(keys, episodes, strict=True)}
        return _Result(policies[name], returns, games, cut_at)

    @contextlib.contextmanager
    def _started(
        self, make_runner: Callable[[EnvPool], EpisodeRunner], deadline: float
    ) -> Iterator[EpisodeRunner]:
        self._check(deadline)
        if self._can_launch:
            limit = min(deadline, time.monotonic() + self._launch_seconds)
            with contextlib.ExitStack() as stack:
                try:
                    pool = self._open_pool(lambda: self._check(limit))
                    stack.callback(pool.close)
                    runner = make_runner(pool)
                    runner.start()
                except (_OutOfTimeError, UnityRLError) as error:
                    if isinstance(error, StoppedError) or not self._training_pool:
                        raise
                    self._can_launch = False
                else:
                    limit = deadline  # which the pool's check reads from now on
                    yield runner
                    return
        assert self._training_pool
        yield make_runner(self._training_pool)

    def _open_pool(self, check: Callable[[], None]) -> EnvPool:
        """The pool calls ``check`` while it waits."""
        settings, context = self._settings, self._context
        if settings.kind == "gym" and self._training_pool:
            return cast("GymPool", self._training_pool).subset(settings.worker_count, self._seed)
        logs = context.folder.path / EVALUATION_LOGS
        pool = open_pool(settings, logs, check, channels=context.options.channels)
        pool.set_parameters(context.curriculum.samplers)
        return pool

    def _check(self, deadline: float) -> None:
        self._context.check_stop()
        if time.monotonic() > deadline:
            raise _OutOfTimeError


def final_episode_limit(trainer: BehaviorTrainer) -> int:
    if trainer.episode_limit:
        return trainer.episode_limit
    if not trainer.scores.longest_episode:
        return trainer.settings.evaluation.max_episode_steps
    return max(_LEAST_EPISODE_LIMIT, 4 * trainer.scores.longest_episode)


def _candidates(task: EvalTask, measured: Selection, results: list[_Result]) -> Iterator[Selection]:
    """The most telling first. Each one's result is added before the next is asked for."""
    last = task.last
    yield last
    if last.can_draw:
        yield _with_other_actions(last)
    best_of_last = _better_actions(task, results, last.path)
    shipped, kept = task.shipped, []
    for path in _promising(last, measured.path, shipped):
        if checkpoint := load_kept(path):
            has_shipped = shipped and shipped.checkpoint == path.name
            actions = shipped.actions if shipped and has_shipped else best_of_last.policy.actions
            yield dataclasses.replace(last.with_checkpoint(path, checkpoint), actions=actions)
            kept.append(results[-1])

    # How a worse policy does best to act says little about a better one.
    def estimate(result: _Result) -> Score:
        return max(result.against(best_of_last), _training(result.policy.checkpoint))

    if last.can_draw and kept:
        best_kept = max(kept, key=estimate)
        if estimate(best_kept).is_clearly_above(Score(best_of_last.mean)):
            yield _with_other_actions(best_kept.policy)


def _promising(last: Selection, best_measured: Path, shipped: Shipped | None) -> list[Path]:
    """Training's returns lag behind its weights, so the most recent are worth a look too."""
    folder = last.path.parent
    paths = [best_measured, shipped.path_in(folder) if shipped else None]
    paths += [*highest_scoring(folder, Scores.of(last.checkpoint).since), *reversed(ranked(folder))]
    earlier = (each for each in dict.fromkeys(paths) if each and step_of(each) < last.last_step)
    return list(earlier)[:_MOST_KEPT]


def _better_actions(task: EvalTask, results: list[_Result], path: Path) -> _Result:
    by_actions = {each.policy.actions: each for each in results if each.policy.path == path}
    if len(by_actions) == 1:
        return by_actions.popitem()[1]
    best_action, drawn = by_actions["deterministic"], by_actions["sampled"]
    if task.has_teams:  # their returns may cancel out, whatever the policy does
        return best_action if best_action.is_clearly_above(drawn) else drawn
    return best_action if best_action.against(drawn).mean >= drawn.mean else drawn


def _best(
    task: EvalTask, measured: Selection, results: list[_Result], is_complete: bool
) -> Selection:
    paths = dict.fromkeys(each.policy.path for each in results)
    each_at_best = [_better_actions(task, results, path) for path in paths]
    policy, reason = measured, measured.reason
    if each_at_best:
        last, *kept = each_at_best
        if better := [each for each in kept if each.is_clearly_above(last)]:
            best = max(better, key=lambda each: each.against(last).mean)
            policy = best.policy
            reason = f"It scored {best.mean:.4g}, and the last policy {last.mean:.4g}."
        elif measured.path in paths:
            policy, reason = last.policy, "No earlier policy was played."
            if kept:
                others = f"the best of {len(kept)} scored {max(each.mean for each in kept):.4g}"
                reason = f"No earlier policy was clearly better: {others}."
        winner = next((each for each in each_at_best if each.policy.path == policy.path), None)
        if winner and (earlier := _shipped_if_better(task, winner, paths)):
            policy, reason = earlier, earlier.reason
    by_actions = {
        each.policy.actions: each.mean for each in results if each.policy.path == policy.path
    }
    if len(by_actions) > 1:
        reason += (
            f" It scored {by_actions['deterministic']:.4g} with deterministic actions, and "
            f"{by_actions['sampled']:.4g} with sampled ones."
        )
    if not is_complete:
        done = "the remaining policies" if results else "any policy"
        reason += (
            f" The final evaluation was cut short before it had scored {done}. To finish it, "
            "resume the run with a higher final_evaluation_seconds."
        )
    played = [
        Played(
            checkpoint=each.policy.path.name,
            actions=each.policy.actions,
            score=each.mean,
            error=each.score.error,
            episodes=len(each.returns),
            cut_at=each.cut_at,
        )
        for each in results
    ]
    if policy.path not in paths:  # what an earlier evaluation found of it still holds
        played += policy.played
    return dataclasses.replace(policy, reason=reason, played=tuple(played), is_final=is_complete)


def _shipped_if_better(task: EvalTask, best: _Result, played: Collection[Path]) -> Selection | None:
    """The policy that an earlier launch chose keeps its score if there was no time to play it."""
    shipped, last = task.shipped, task.last
    if not shipped or shipped.last_step < Scores.of(last.checkpoint).since:
        return None
    path = shipped.path_in(last.path.parent)
    then = result_of(shipped.played, shipped.checkpoint, shipped.actions)
    if not (path and then) or path in played:
        return None
    is_better = Score(then.score, then.error).is_clearly_above(best.score)
    if not (is_better and (kept := load_kept(path))):
        return None
    kept = dataclasses.replace(kept, spec=last.checkpoint.spec)
    reason = f"It scored {then.score:.4g} earlier, and the best one now {best.mean:.4g}."
    return Selection(path, kept, shipped.actions, reason, last.last_step, (then,))


def _with_other_actions(policy: Selection) -> Selection:
    return policy.acting("sampled" if policy.actions == "deterministic" else "deterministic")


def _training(checkpoint: Checkpoint) -> Score:
    return Scores.of(checkpoint).training or Score(float("-inf"))


def _places(episodes: list[Episode]) -> Iterator[tuple[int, int]]:
    places = Counter[int]()
    for each in episodes:
        places[each.worker] += 1
        yield each.worker, places[each.worker]


def _part_of(deadline: float, share: float) -> float:
    """The moment at which that share of the remaining time is used up."""
    now = time.monotonic()
    return now + share * (deadline - now)
