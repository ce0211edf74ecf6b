"""The end of training: choosing each behaviour's policy, and exporting it."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from unity_rl.errors import InputError, RunError
from unity_rl.pools.base import EnvPool, Workers
from unity_rl.pools.opening import open_pool
from unity_rl.runs.curriculum import Curriculum
from unity_rl.runs.exporting import is_exported_since, is_model_of, set_model_aside, ship
from unity_rl.runs.final_evaluation import LEAST_SECONDS, SHARE_OF_THE_RUN, Contest, FinalEvaluation
from unity_rl.runs.learner import Learner
from unity_rl.runs.occasion import Occasion
from unity_rl.runs.periodic import beside_training
from unity_rl.runs.selection import Selection, load_latest, select_best, select_by_scores
from unity_rl.settings.run import RunSettings, evaluation_seed
from unity_rl.storage.checkpoints import Checkpoint, serialize
from unity_rl.storage.folder import EVALUATION_LOGS, model_path, write_bytes
from unity_rl.storage.shipped import read_shipped

if TYPE_CHECKING:
    from unity_rl.pools.gym import GymPool

# A policy that never fails, or is stuck, is scored as it stands after this many decisions, or four
# times training's longest episode.
_LEAST_EPISODE_LIMIT = 1000

logger = logging.getLogger(__name__)


class Exporter:
    def __init__(
        self,
        settings: RunSettings,
        pool: Workers,
        run: Path,
        check_stop: Callable[[], None],
        occasion: Occasion,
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
        self, learners: Mapping[Path, Learner], curriculum: Curriculum, may_play: bool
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

    def _episode_limit(self, learner: Learner) -> int:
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
                return cast("GymPool", training_pool).lend(own.worker_count, seed)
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


def _users_model(path: Path, latest: Checkpoint, learner: Learner) -> Path | None:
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


def _save_again_if_gone(learner: Learner, selection: Selection | None) -> None:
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
    path: Path, latest: Checkpoint, learner: Learner, curriculum: Curriculum
) -> bool:
    """Whether nothing has changed since an earlier launch chose."""
    shipped = read_shipped(path.parent)
    if not (shipped and shipped.path_in(path.parent)) or learner.scores.since > latest.steps:
        return False
    then = shipped.last_step, shipped.spec, shipped.curriculum["values"]
    return then == (latest.steps, latest.spec.to_dict(), curriculum.state_dict()["values"])
