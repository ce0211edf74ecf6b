"""The end of training: playing the most promising policies, and exporting the best."""

import contextlib
import dataclasses
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from unity_rl.errors import InputError, RunError, StoppedError, UnityRLError
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import open_pool
from unity_rl.rollout.collector import Controller
from unity_rl.rollout.transitions import Episode, group_returns
from unity_rl.runner.context import RunContext
from unity_rl.runner.curriculum import Curriculum
from unity_rl.runner.episodes import EpisodeRunner
from unity_rl.runner.eval_callback import beside_training
from unity_rl.runner.exporting import is_exported_since, is_model_of, set_model_aside, ship
from unity_rl.runner.scores import Score, Scores
from unity_rl.runner.selection import (
    Selection,
    load_kept,
    load_latest,
    select_best,
    select_by_scores,
)
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.run import RunSettings, evaluation_seed
from unity_rl.storage.checkpoints import Checkpoint, serialize
from unity_rl.storage.folder import EVALUATION_LOGS, model_path, write_bytes
from unity_rl.storage.ranking import Played, highest_scoring, ranked, read_shipped, step_of
from unity_rl.types import Spec

if TYPE_CHECKING:
    from unity_rl.pools.gym import GymPool

logger = logging.getLogger(__name__)

SHARE_OF_THE_RUN, LEAST_SECONDS = 1 / 20, 5.0
_MOST_KEPT = 4
# Counts and not times, so that the same run ships the same policy unless time runs out.
_EPISODES, _MOST_EPISODES, _FEWEST_EPISODES = 20, 500, 5
_LEAST_STEPS, _SHARE_OF_STEPS = 2000, 1 / 200  # that each policy plays


class Contest(NamedTuple):
    """One behaviour's part in the evaluation."""

    last: Selection
    episode_limit: int
    has_teams: bool


class _Result(NamedTuple):
    policy: Selection
    # By worker, and by place among that worker's episodes: equal keys began from the same seed.
    returns: dict[tuple[int, int], float]
    cut_at: int | None  # decisions, if any episode had not ended by then

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns.values())

    @property
    def score(self) -> Score:
        return Score.of(list(self.returns.values()))

    def against(self, other: "_Result") -> Score:
        """The other's mean, plus how much better this one did in the episodes that both played."""
        shared = self.returns.keys() & other.returns.keys()
        if len(shared) < _FEWEST_EPISODES:
            return Score(other.mean)
        gain = Score.of([self.returns[key] - other.returns[key] for key in shared])
        return Score(other.mean + gain.mean, gain.error)

    def is_clearly_above(self, other: "_Result") -> bool:
        return self.against(other).is_clearly_above(Score(other.mean))


class _OutOfTimeError(Exception):
    pass


class FinalEvaluation:
    """Each policy gets a new player with the same seed, and so the same episodes. Where launches
    fail or take too long, training's players are reset instead."""

    def __init__(
        self,
        seconds: float,
        open_pool: Callable[[Callable[[], None]], EnvPool] | None,
        training_pool: EnvPool | None,
        check_stop: Callable[[], None],
    ) -> None:
        """``open_pool`` takes the check that it is to call while it waits."""
        self._end = time.monotonic() + seconds
        self._launch_seconds = seconds / 4 if training_pool else seconds
        self._open_pool = open_pool
        self._training_pool = training_pool
        self._check_stop = check_stop

    def choose(
        self, measured: Mapping[str, Selection], contests: Mapping[str, Contest]
    ) -> dict[str, Selection]:
        """One behaviour at a time, since the others are part of its game. ``measured`` holds the
        choices that stored scores make, which stand unless play overturns them."""
        chosen = dict(measured)
        for number, (name, contest) in enumerate(contests.items()):
            results: list[_Result] = []
            is_complete = False
            deadline = _part_of(self._end, 1 / (len(contests) - number))
            try:
                for policy in _candidates(contest, measured[name], results):
                    count = len(results[0].returns) if results else None
                    policies = {**chosen, name: policy}
                    results.append(self._play(name, policies, contest, count, deadline))
                is_complete = True
            except _OutOfTimeError:
                pass
            except StoppedError as stop:
                logger.info("%s The final evaluation ends here.", stop)
                break
            except Exception as error:  # whatever a user's environment raises, a model must ship
                logger.warning("The final evaluation ended early. %s", error)
            finally:
                chosen[name] = _best(contest, measured[name], results, is_complete)
        return chosen

    def _play(
        self,
        name: str,
        policies: Mapping[str, Selection],
        contest: Contest,
        count: int | None,
        deadline: float,
    ) -> _Result:
        """So many episodes. The first policy sets that number, and leaves time for the others."""

        def cast(behavior: str, spec: Spec) -> Controller | None:
            if behavior not in policies:
                return None
            checkpoint = policies[behavior].checkpoint
            draws, places = policies[behavior].actions == "sampled", checkpoint.spec.sensor_places
            return Controller(checkpoint.policy(), draws, sensor_places=places)

        def make_trial(pool: EnvPool) -> EpisodeRunner:
            return EpisodeRunner(pool, cast, {name: count or _MOST_EPISODES}, contest.episode_limit)

        steps = max(_LEAST_STEPS, _SHARE_OF_STEPS * contest.last.last_step)
        soon = _part_of(deadline, 1 / 2 if count else 1 / 4)
        episodes: list[Episode] = []
        with self._started(make_trial, deadline) as trial:
            for collected in trial.exchanges():
                if name in collected and collected[name].scored:
                    episodes = trial.episodes()[name]
                    is_enough = len(episodes) >= _EPISODES and not count
                    if is_enough and sum(each.length for each in episodes) >= steps:
                        break
                if len(episodes) >= _FEWEST_EPISODES and time.monotonic() > soon:
                    break
                self._check(deadline)
        if len(episodes) < _FEWEST_EPISODES:  # the behaviour has left the scene
            raise _OutOfTimeError
        cut_at = contest.episode_limit if any(each.was_cut for each in episodes) else None
        return _Result(policies[name], _returns(episodes), cut_at)

    @contextlib.contextmanager
    def _started(
        self, make_trial: Callable[[EnvPool], EpisodeRunner], deadline: float
    ) -> Iterator[EpisodeRunner]:
        self._check(deadline)
        if self._open_pool:
            limit = min(deadline, time.monotonic() + self._launch_seconds)
            with contextlib.ExitStack() as stack:
                try:
                    pool = self._open_pool(lambda: self._check(limit))
                    stack.callback(pool.close)
                    trial = make_trial(pool)
                    trial.start()
                except (_OutOfTimeError, UnityRLError) as error:
                    if isinstance(error, StoppedError) or not self._training_pool:
                        raise
                    self._open_pool = None
                else:
                    limit = deadline
                    yield trial
                    return
        assert self._training_pool
        yield make_trial(self._training_pool)

    def _check(self, deadline: float) -> None:
        self._check_stop()
        if time.monotonic() > deadline:
            raise _OutOfTimeError


def _candidates(
    contest: Contest, measured: Selection, results: list[_Result]
) -> Iterator[Selection]:
    """The most telling first. Each one's result is added before the next is asked for."""
    last = contest.last
    yield last
    if last.can_draw:
        yield _other_way(last)
    best_of_last = _better_way(contest, results, last.path)
    shipped, kept = read_shipped(last.path.parent), []
    for path in _promising(last, measured.path):
        if checkpoint := load_kept(path):
            checkpoint = dataclasses.replace(checkpoint, spec=last.checkpoint.spec)
            has_shipped = shipped and shipped.checkpoint == path.name
            actions = shipped.actions if shipped and has_shipped else best_of_last.policy.actions
            yield dataclasses.replace(last, path=path, checkpoint=checkpoint, actions=actions)
            kept.append(results[-1])

    # How a worse policy does best to act says little about a better one.
    def promise(result: _Result) -> Score:
        return max(result.against(best_of_last), _training(result.policy.checkpoint))

    if last.can_draw and kept:
        rival = max(kept, key=promise)
        if promise(rival).is_clearly_above(Score(best_of_last.mean)):
            yield _other_way(rival.policy)


def _promising(last: Selection, best_measured: Path) -> list[Path]:
    """Training's returns lag behind its weights, so the most recent are worth a look too."""
    folder, shipped = last.path.parent, read_shipped(last.path.parent)
    paths = [best_measured, shipped.path_in(folder) if shipped else None]
    paths += [*highest_scoring(folder, Scores.of(last.checkpoint).since), *reversed(ranked(folder))]
    earlier = (each for each in dict.fromkeys(paths) if each and step_of(each) < last.last_step)
    return list(earlier)[:_MOST_KEPT]


def _better_way(contest: Contest, results: list[_Result], path: Path) -> _Result:
    ways = {each.policy.actions: each for each in results if each.policy.path == path}
    if len(ways) == 1:
        return ways.popitem()[1]
    best_action, drawn = ways["deterministic"], ways["sampled"]
    if contest.has_teams:  # their returns may cancel out, whatever the policy does
        return best_action if best_action.is_clearly_above(drawn) else drawn
    return best_action if best_action.against(drawn).mean >= drawn.mean else drawn


def _best(
    contest: Contest, measured: Selection, results: list[_Result], is_complete: bool
) -> Selection:
    paths = dict.fromkeys(each.policy.path for each in results)
    best_ways = [_better_way(contest, results, path) for path in paths]
    policy, reason = measured, measured.reason
    if best_ways:
        last, *kept = best_ways
        if better := [each for each in kept if each.is_clearly_above(last)]:
            best = max(better, key=lambda each: each.against(last).mean)
            policy = best.policy
            reason = f"It scored {best.mean:.4g}, and the last policy {last.mean:.4g}."
        elif measured.path in paths:
            policy, reason = last.policy, "No earlier one was played."
            if kept:
                rival = f"the best of {len(kept)} scored {max(each.mean for each in kept):.4g}"
                reason = f"No earlier one was clearly better: {rival}."
    ways = {each.policy.actions: each.mean for each in results if each.policy.path == policy.path}
    if len(ways) > 1:
        reason += (
            f" It scored {ways['deterministic']:.4g} with deterministic actions, and "
            f"{ways['sampled']:.4g} with sampled ones."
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
        played += measured.played
    return dataclasses.replace(policy, reason=reason, played=tuple(played), is_final=is_complete)


def _other_way(policy: Selection) -> Selection:
    return policy.acting("sampled" if policy.actions == "deterministic" else "deterministic")


def _training(checkpoint: Checkpoint) -> Score:
    return Scores.of(checkpoint).training or Score(float("-inf"))


def _returns(episodes: list[Episode]) -> dict[tuple[int, int], float]:
    """With their groups'. An agent that left early saw only part of that, so it gets the mean."""
    shared, places = statistics.fmean(group_returns(episodes) or [0]), Counter[int]()
    returns = {}
    for each in episodes:
        places[each.worker] += 1
        of_group = shared if each.left_early else each.total_group_reward
        returns[each.worker, places[each.worker]] = each.total_reward + of_group
    return returns


def _part_of(deadline: float, share: float) -> float:
    """The moment at which that share of the remaining time is used up."""
    now = time.monotonic()
    return now + share * (deadline - now)


# A policy that never fails, or is stuck, is scored as it stands after this many decisions, or four
# times training's longest episode.
_LEAST_EPISODE_LIMIT = 1000


class Exporter:
    def __init__(
        self,
        settings: RunSettings,
        pool: Workers,
        run: Path,
        check_stop: Callable[[], None],
        occasion: RunContext,
    ) -> None:
        self.models: dict[str, str] = {}
        self.summaries: dict[str, dict[str, Any]] = {}
        self._settings = settings
        self._pool = pool
        self._run = run
        self._check_stop = check_stop
        self._occasion = occasion
        self._started = time.monotonic()

    def export(
        self, learners: Mapping[Path, BehaviorTrainer], curriculum: Curriculum, may_play: bool
    ) -> None:
        """``learners`` are by folder. Raises ``RunError`` if one of them is left with no model."""
        self.models, self.summaries = {}, {}
        chosen, standing, contests, users_models = {}, {}, {}, {}
        try:
            latest = load_latest(self._run, learners)
        except InputError as error:
            raise RunError(f"Nothing was exported. {error}") from error
        for path, checkpoint in latest.items():
            learner = learners[path.parent]
            if learner.steps == learner.first_step:
                users_models[learner.name] = _users_model(path, checkpoint, learner)
            name, checkpoint = learner.name, dataclasses.replace(checkpoint, spec=learner.spec)
            if _choice_stands(path, checkpoint, learner, curriculum):
                chosen[name] = standing[name] = select_best(path, checkpoint)
            else:
                chosen[name] = select_by_scores(path, checkpoint)
                if learner.own.deterministic:  # its training never drew an action
                    chosen[name] = chosen[name].acting("deterministic")
            if not (chosen[name].is_final or learner.ladder):
                last = dataclasses.replace(chosen[name], path=path, checkpoint=checkpoint)
                teams = set(self._pool.teams.get(name, {}).values())
                contests[name] = Contest(last, self._episode_limit(learner), len(teams) > 1)
        if may_play and contests and (evaluation := self._final_evaluation(curriculum)):
            try:
                chosen = evaluation.choose(chosen, contests)
            finally:
                for learner in learners.values():
                    _save_again_if_gone(learner, chosen.get(learner.name))
        failures = []
        for name, selection in chosen.items():
            try:
                self._ship(selection, standing.get(name), users_models.get(name), curriculum)
            except Exception as error:
                failures.append(f"'{name}' is saved, but it was not exported. {error}")
                if not isinstance(error, InputError):  # which says what to do
                    failures.append(f'To try again: unity-rl export "{self._run}"')
                if model_path(selection.path.parent).is_file():
                    failures.append(_retire_model(model_path(selection.path.parent)))
        if failures:
            raise RunError("\n".join(failures))

    def _ship(
        self,
        selection: Selection,
        earlier: Selection | None,
        users_model: Path | None,
        curriculum: Curriculum,
    ) -> None:
        name, model = selection.checkpoint.behavior, model_path(selection.path.parent)
        keeps_model = bool(users_model) and not is_model_of(model, selection)
        if selection is not earlier or not model.is_file():
            ship(selection, self._run, curriculum.state_dict(), keeps_model)
        self.models[name] = str(model)
        if keeps_model:
            logger.info("%s is left as export wrote it, since nothing was trained.", model)
            return
        self.summaries[name] = {
            "checkpoint": selection.path.name,
            "step": selection.checkpoint.steps,
            "actions": selection.actions,
            **selection.score(),
            "reason": selection.reason,
        }

    def _episode_limit(self, learner: BehaviorTrainer) -> int:
        if learner.episode_limit:
            return learner.episode_limit
        if not learner.scores.longest_episode:
            return learner.own.evaluation.max_episode_steps
        return max(_LEAST_EPISODE_LIMIT, 4 * learner.scores.longest_episode)

    def _final_evaluation(self, curriculum: Curriculum) -> FinalEvaluation | None:
        settings, seconds = self._settings, self._settings.final_evaluation_seconds
        if seconds is None:
            seconds = max(LEAST_SECONDS, SHARE_OF_THE_RUN * (time.monotonic() - self._started))
        if not seconds or settings.kind == "editor":
            return None
        # Not the seed of eval, whose score must not be one that the policy was chosen for.
        seed = evaluation_seed(evaluation_seed(settings.seed))
        own = beside_training(settings, settings.worker_count, seed)
        engine = own.engine.model_copy(update={"monitor": False})
        own = own.model_copy(update={"max_restarts": 0, "engine": engine})

        def open_own_pool(check: Callable[[], None]) -> EnvPool:
            if settings.kind == "gym" and training_pool:
                return cast("GymPool", training_pool).subset(own.worker_count, seed)
            logs = self._run / EVALUATION_LOGS
            pool = open_pool(own, logs, check, channels=self._occasion.channels)
            pool.set_parameters(curriculum.samplers)
            return pool

        training_pool = cast(EnvPool, self._pool) if self._occasion.ray is None else None
        # A second player would write to the same log, or pass the last port.
        can_launch = "-logfile" not in map(str.lower, own.env_args) and (own.base_port or 0) < 2**16
        if not (can_launch or training_pool):
            return None
        launch = open_own_pool if can_launch else None
        return FinalEvaluation(seconds, launch, training_pool, self._check_stop)


def _users_model(path: Path, latest: Checkpoint, learner: BehaviorTrainer) -> Path | None:
    """The behaviour's model, if ``export`` may have written it since the latest checkpoint."""
    model = model_path(path.parent)
    if not (model.is_file() and is_exported_since(model, path)):
        return None
    earlier = select_best(path, latest)
    if read_shipped(path.parent) and is_model_of(model, earlier):
        return None
    if earlier.checkpoint.spec.sensor_places != learner.spec.sensor_places:  # it no longer fits
        logger.info("%s", _retire_model(model))
        return None
    return model


def _save_again_if_gone(learner: BehaviorTrainer, selection: Selection | None) -> None:
    """The run's folder can be moved or deleted while the final evaluation plays."""
    if not learner.saver.is_on_disk(learner.last_saved):
        learner.save_last()
    if selection and not selection.path.exists():
        write_bytes(selection.path, serialize(selection.checkpoint))


def _retire_model(model: Path) -> str:
    """It must not be taken for the result of this training."""
    try:
        return f"The model of an earlier export is now named {set_model_aside(model).name}."
    except OSError:
        return f"{model} is still the model of an earlier export."


def _choice_stands(
    path: Path, latest: Checkpoint, learner: BehaviorTrainer, curriculum: Curriculum
) -> bool:
    """Whether nothing has changed since an earlier launch chose."""
    shipped = read_shipped(path.parent)
    if not (shipped and shipped.path_in(path.parent)) or learner.scores.since > latest.steps:
        return False
    then = shipped.last_step, shipped.spec, shipped.curriculum["values"]
    return then == (latest.steps, latest.spec.to_dict(), curriculum.state_dict()["values"])
