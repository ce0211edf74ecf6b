"""From a run's checkpoints to its ONNX files: at the end of training, and for ``export``."""

import contextlib
import dataclasses
import itertools
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unity_rl import windows
from unity_rl.errors import InputError, RunError
from unity_rl.onnx_export.packages import unknown_package_note
from unity_rl.pools.opening import temporary_pool
from unity_rl.runner.context import RunContext
from unity_rl.runner.converting import for_scene
from unity_rl.runner.final_evaluation import EvalTask, FinalEvaluation, final_episode_limit
from unity_rl.runner.selection import (
    Selection,
    load_latest,
    load_policy,
    select_best,
    select_by_scores,
    select_checkpoints,
)
from unity_rl.runner.trainer import BehaviorTrainer
from unity_rl.settings.loading import load_settings
from unity_rl.storage import mlagents
from unity_rl.storage.checkpoints import Checkpoint, serialize
from unity_rl.storage.folder import is_folder_of, model_path, safe_name, write_bytes
from unity_rl.storage.ranking import (
    ActionChoice,
    Shipped,
    is_current,
    read_shipped,
    step_of,
    write_shipped,
)
from unity_rl.storage.run_settings import read_run_config
from unity_rl.types import Spec

logger = logging.getLogger(__name__)


class Exporter:
    """Chooses each behaviour's policy at the end of training, and writes its model."""

    def __init__(self, context: RunContext) -> None:
        self.models: dict[str, str] = {}
        self.summaries: dict[str, dict[str, Any]] = {}
        self._context = context
        self._run = context.folder.path
        self._started = time.monotonic()

    def export(self, trainers: Mapping[Path, BehaviorTrainer], may_play: bool) -> None:
        """``trainers`` are by folder. Raises ``RunError`` if one of them is left with no model."""
        self.models, self.summaries = {}, {}
        chosen, unchanged, tasks, with_users_model = {}, {}, {}, set()
        try:
            latest = load_latest(self._run, trainers)
        except InputError as error:
            raise RunError(f"Nothing was exported. {error}") from error
        for path, checkpoint in latest.items():
            trainer, shipped = trainers[path.parent], read_shipped(path.parent)
            if _has_users_model(path, checkpoint, shipped, trainer):
                with_users_model.add(trainer.name)
            name, checkpoint = trainer.name, dataclasses.replace(checkpoint, spec=trainer.spec)
            if self._choice_stands(path, checkpoint, shipped, trainer):
                chosen[name] = unchanged[name] = select_best(path, checkpoint, shipped)
            else:
                chosen[name] = select_by_scores(path, checkpoint, shipped)
                if trainer.settings.deterministic:  # its training never drew an action
                    chosen[name] = chosen[name].acting("deterministic")
            if not (chosen[name].is_final or trainer.opponents):
                last = dataclasses.replace(chosen[name], path=path, checkpoint=checkpoint)
                teams = set(self._context.pool.teams.get(name, {}).values())
                tasks[name] = EvalTask(last, shipped, final_episode_limit(trainer), len(teams) > 1)
        evaluation = FinalEvaluation(self._context, time.monotonic() - self._started)
        if may_play and tasks and evaluation.is_possible:
            try:
                chosen = evaluation.choose(chosen, tasks)
            finally:
                for trainer in trainers.values():
                    _save_again_if_gone(trainer, chosen.get(trainer.name))
        failures = []
        for name, selection in chosen.items():
            try:
                self._ship(selection, unchanged.get(name), name in with_users_model)
            except Exception as error:
                failures.append(f"'{name}' is saved, but it was not exported. {error}")
                if not isinstance(error, InputError):  # which says what to do
                    failures.append(f'To try again: unity-rl export "{self._run}"')
                if model_path(selection.path.parent).is_file():
                    failures.append(_retire_model(model_path(selection.path.parent)))
        if failures:
            raise RunError("\n".join(failures))

    def _choice_stands(
        self, path: Path, latest: Checkpoint, shipped: Shipped | None, trainer: BehaviorTrainer
    ) -> bool:
        """Whether nothing has changed since an earlier launch chose."""
        if not (is_current(shipped, latest.steps) and shipped.path_in(path.parent)):
            return False
        then = shipped.spec, shipped.curriculum["values"]
        now = latest.spec.to_dict(), self._context.curriculum.state_dict()["values"]
        return then == now and trainer.scores.since <= latest.steps

    def _ship(self, selection: Selection, earlier: Selection | None, has_users_model: bool) -> None:
        name, model = selection.checkpoint.behavior, model_path(selection.path.parent)
        keeps_model = has_users_model and not _is_model_of(model, selection)
        if selection is not earlier or not model.is_file():
            _record_choice(selection, self._context.curriculum.state_dict())
            if not keeps_model:
                _export_policy(selection, self._run, model)
        self.models[name] = str(model)
        if keeps_model:
            logger.info("Nothing was trained, so %s stays as the export command wrote it.", model)
            return
        self.summaries[name] = {
            "checkpoint": selection.path.name,
            "step": selection.checkpoint.steps,
            "actions": selection.actions,
            **selection.score(),
            "reason": selection.reason,
        }


def run_export(
    run: Path,
    choice: str | None,
    package_version: str | None,
    actions: ActionChoice | None,
    out: Path | None,
) -> dict[str, str]:
    """The file of each behaviour."""
    selections = [each.acting(actions) for each in select_checkpoints(run, choice)]
    if out and not out.is_dir() and len(selections) > 1:
        names = ", ".join(repr(each.checkpoint.behavior) for each in selections)
        raise InputError(
            f"--out names one file, and this run has a model for each of {names}. Give a folder "
            "that exists, or choose one behaviour with --checkpoint FILE."
        )
    models = {}
    for selection in selections:
        checkpoint = for_scene(selection.path, selection.checkpoint, None)
        name, spec = checkpoint.behavior, spec_with_bounds(checkpoint, run)
        spec = dataclasses.replace(spec, package_version=package_version or spec.package_version)
        checkpoint = dataclasses.replace(checkpoint, spec=spec)
        folder = selection.path.absolute().parent
        path = model_path(run / (folder.name if is_folder_of(name, folder) else safe_name(name)))
        if out:
            path = out / path.name if out.is_dir() else out
        selection = dataclasses.replace(selection, checkpoint=checkpoint)
        models[name] = _export_policy(selection, run, path.absolute())
        if note := unknown_package_note(spec, actions == "deterministic"):
            logger.warning("%s", note)
    return models


def _record_choice(selection: Selection, curriculum: dict[str, Any]) -> None:
    checkpoint = selection.checkpoint
    is_last = checkpoint.steps == selection.last_step
    logger.info(
        "For its model, '%s' uses %s, with %s actions. %s",
        checkpoint.behavior,
        "its last policy" if is_last else f"the policy of step {checkpoint.steps:,}",
        selection.actions,
        selection.reason,
    )
    record = Shipped(
        checkpoint=selection.path.name,
        actions=selection.actions,
        reason=selection.reason,
        last_step=selection.last_step,
        spec=checkpoint.spec.to_dict(),
        curriculum={key: curriculum[key] for key in ("lessons", "names", "values")},
        played=list(selection.played),
        is_final=selection.is_final,
    )
    write_shipped(selection.path.parent, record)


def _is_model_of(path: Path, selection: Selection) -> bool:
    """Whether the file is what a run's end would write. One that cannot be read counts as that."""
    from unity_rl.onnx_export.runtime import OnnxModel

    try:
        metadata = OnnxModel(path).metadata
    except InputError:
        return True
    own = str(selection.checkpoint.steps), selection.actions
    package = selection.checkpoint.spec.package_version
    is_for_package = not package or metadata.get("package_version", package) == package
    return is_for_package and (metadata.get("step"), metadata.get("actions")) == own


def _export_policy(selection: Selection, run: Path, path: Path) -> str:
    checkpoint = selection.checkpoint
    try:
        from unity_rl.onnx_export.model import build_model  # a broken onnx must not cost a run

        model = build_model(
            load_policy(checkpoint),
            checkpoint.spec,
            deterministic=selection.actions == "deterministic",
            metadata=_metadata(selection, run),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        if path == model_path(selection.path.absolute().parent):
            _keep_if_irreplaceable(path, selection)
        if path.is_relative_to(run := run.absolute()) and mlagents.is_from_mlagents(path):
            mlagents.keep_copies(run, is_replaced=False)
            mlagents.copy_aside(run, [path])
        write_bytes(path, model.SerializeToString())
    except InputError:
        raise
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {windows.explained(error)} The checkpoints are intact. With "
            "export, --out writes the model somewhere else."
        ) from error
    except Exception as error:
        raise RunError(
            f"Cannot export {path}: {type(error).__name__}: {error}. The checkpoints are intact."
        ) from error
    logger.info(
        "Exported step %s, with %s actions, to %s", f"{checkpoint.steps:,}", selection.actions, path
    )
    return str(path)


def _is_exported_since(model: Path, checkpoint: Path) -> bool:
    if last_step := _step_of_model(model, "last_step"):
        return last_step == step_of(checkpoint)
    return model.stat().st_mtime + 2 >= checkpoint.stat().st_mtime  # the first release gave no step


def _set_model_aside(model: Path) -> Path:
    """Under a name such as mlagents-learn gives to earlier models."""
    stem = f"{model.stem}-{_step_of_model(model) or 'earlier'}"
    names = (f"{stem}{f'-{n}' if n > 1 else ''}.onnx" for n in itertools.count(1))
    free = next(path for path in map(model.with_name, names) if not path.exists())
    return windows.retried(model.replace, free)


def _keep_if_irreplaceable(model: Path, selection: Selection) -> None:
    """As when the latest checkpoints were deleted or damaged."""
    if (step := _step_of_model(model) or 0) > selection.last_step:
        logger.warning(
            "%s is of step %s, which no checkpoint has reached, so it is kept as %s.",
            *(model.name, f"{step:,}", _set_model_aside(model).name),
        )


def _step_of_model(path: Path, key: str = "step") -> int | None:
    with contextlib.suppress(Exception):  # it may be missing, or hold anything
        import onnx

        entries = onnx.load_from_string(path.read_bytes()).metadata_props
        return next(int(entry.value) for entry in entries if entry.key == key)
    return None


def _metadata(selection: Selection, run: Path) -> dict[str, str]:
    """It ships inside the game, so it holds no path of the user's."""
    checkpoint = selection.checkpoint
    metadata = {
        "run": run.resolve().name,
        "behavior": checkpoint.behavior,
        "step": str(checkpoint.steps),
        "last_step": str(selection.last_step),
    }
    for key, stored in ("lessons", "lessons"), ("parameters", "values"):
        if checkpoint.curriculum.get(stored):
            metadata[key] = json.dumps(checkpoint.curriculum[stored])
    if score := selection.score():
        metadata |= score | {"score": f"{score['score']:.6g}"}
    return metadata


def spec_with_bounds(checkpoint: Checkpoint, run: Path) -> Spec:
    """Format 4 did not store a Gymnasium task's range of actions, so the task is asked."""
    spec = checkpoint.spec
    if spec.action_bounds or spec.package_version or checkpoint.settings.architecture == "mlagents":
        return spec
    try:
        settings = load_settings(read_run_config(run))
    except InputError as error:  # a checkpoint may have no run around it
        if not checkpoint.settings_files:
            logger.warning(
                "%s If the game is a Gymnasium task, the range of its actions is therefore "
                "unknown, and they are given in [-1, 1] or from 0.",
                error,
            )
        return spec
    if settings.kind != "gym":
        return spec
    if str(settings.env).count(":") == 1:  # exporting must not import a module that a file names
        one_copy = settings.model_copy(update={"num_envs": 1})
        with contextlib.suppress(InputError), temporary_pool(one_copy) as pool:
            (task,) = pool.specs.values()
            if task.fits(spec):
                return dataclasses.replace(spec, action_bounds=task.action_bounds)
    logger.warning(
        "This run does not record the range of its task's actions, so the model gives them as "
        "the policy does, in [-1, 1] or from 0. To record it, start the run once with --resume."
    )
    return spec


def _has_users_model(
    path: Path, latest: Checkpoint, shipped: Shipped | None, trainer: BehaviorTrainer
) -> bool:
    """Whether ``export`` may have written the model since the behaviour last trained."""
    model = model_path(path.parent)
    has_trained = trainer.steps != trainer.first_step
    if has_trained or not (model.is_file() and _is_exported_since(model, path)):
        return False
    earlier = select_best(path, latest, shipped)
    if shipped and _is_model_of(model, earlier):
        return False
    if earlier.checkpoint.spec.sensor_places != trainer.spec.sensor_places:  # it no longer fits
        logger.info("%s", _retire_model(model))
        return False
    return True


def _save_again_if_gone(trainer: BehaviorTrainer, selection: Selection | None) -> None:
    """The run's folder can be moved or deleted while the final evaluation plays."""
    if not trainer.saver.is_on_disk(trainer.last_saved):
        trainer.save_last()
        logger.info("Saved %s", trainer.last_saved)
    if selection and not selection.path.exists():
        write_bytes(selection.path, serialize(selection.checkpoint))


def _retire_model(model: Path) -> str:
    """It must not be taken for the result of this training."""
    try:
        return f"The model of an earlier export is now named {_set_model_aside(model).name}."
    except OSError:
        return f"{model} is still the model of an earlier export."
