"""Saved policies, ready to play: ONNX models, or a run's checkpoints.

Each kind imports only its own libraries, which shortens start-up.
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unity_rl.errors import InputError
from unity_rl.rollout.collector import Controller
from unity_rl.runner.curriculum import describe_lessons, furthest
from unity_rl.settings.algorithms import DQNSettings, LearningSettings
from unity_rl.settings.parameters import Parameter
from unity_rl.storage import mlagents
from unity_rl.storage.folder import model_path
from unity_rl.storage.ranking import (
    ActionChoice,
    behavior_folders,
    is_current,
    latest_step,
    read_shipped,
    step_of,
)
from unity_rl.storage.run_settings import led_by_mlagents
from unity_rl.types import Spec

if TYPE_CHECKING:
    from unity_rl.onnx_export.runtime import OnnxModel
    from unity_rl.runner.selection import Selection

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedPolicy:
    behavior: str  # that it was trained as, if that is known
    path: Path
    step: int | None
    actions: str
    made_for: str  # its observations and actions, in words
    fits: Callable[[Spec], bool]
    controller: Callable[[Spec], Controller]

    def is_for(self, name: str) -> bool:
        """mlagents-learn adds the step to the names of a behaviour's earlier models."""
        return name == self.behavior or f"{self.path.stem}-".lower().startswith(f"{name}-".lower())


@dataclass
class PolicyLoader:
    """Policies are by the name of the behaviour that each was trained as."""

    stack: contextlib.ExitStack  # which gives the calling program its torch settings back
    seed: int
    renamed_sensors: Mapping[str, str]

    def __post_init__(self) -> None:
        # One for each use, or two policies that meet would draw the same actions.
        self._seeds = itertools.count(self.seed)

    def run(
        self,
        run: Path,
        choice: str | None = None,
        actions: ActionChoice | None = None,
        epsilon: float | None = None,
        may_use_models: bool = True,
    ) -> dict[str, LoadedPolicy]:
        """With nothing else asked for, these are its ONNX files, if they hold what ships."""
        is_plain = may_use_models and (choice, actions, epsilon) == (None, None, None)
        if is_plain and not led_by_mlagents(run) and (models := self._current_models(run)):
            return {each.metadata["behavior"]: self._of_model(each, None) for each in models}

        from unity_rl.runner.selection import select_checkpoints

        chosen = {each.checkpoint.behavior: each for each in select_checkpoints(run, choice)}
        if len(chosen) < len({*behavior_folders(run), *mlagents.trained_folders(run)}):  # a file
            shipped = {each.checkpoint.behavior: each for each in select_checkpoints(run, None)}
            if len(shipped) > 1 and chosen.keys().isdisjoint(shipped):
                raise InputError(
                    f"{choice} is a policy for {', '.join(map(repr, chosen))}, and this run has "
                    f"{', '.join(map(repr, shipped))}. Give the run that it belongs to."
                )
            chosen = shipped | chosen if len(shipped) > 1 else chosen
        return {n: self._of_checkpoint(each.acting(actions), epsilon) for n, each in chosen.items()}

    def checkpoint(self, path: Path) -> dict[str, LoadedPolicy]:
        from unity_rl.runner.selection import select_checkpoints

        (selection,) = select_checkpoints(path.absolute().parent.parent, str(path.absolute()))
        return {selection.checkpoint.behavior: self._of_checkpoint(selection, None)}

    def model(self, path: Path, actions: ActionChoice | None = None) -> dict[str, LoadedPolicy]:
        return {path.stem: self._of_model(self._open(path), actions)}

    def sibling(self, folder: Path, name: str, spec: Spec) -> LoadedPolicy | None:
        """The model of that behaviour, if the folder has one."""
        for path in folder.glob("*.onnx"):
            if path.stem == name:
                (policy,) = self.model(path).values()
                return policy if policy.fits(spec) else None
        return None

    def _open(self, path: Path) -> "OnnxModel":
        from unity_rl.onnx_export.runtime import OnnxModel, set_seed

        set_seed(next(self._seeds))
        return OnnxModel(path)

    def _current_models(self, run: Path) -> list["OnnxModel"]:
        """None at all, if one is missing or holds other weights than those that ship."""
        models = []
        for folder in behavior_folders(run):
            try:
                models.append(self._open(model_path(folder)))
            except InputError:
                return []
            metadata, last_step = models[-1].metadata, latest_step(folder)
            shipped = read_shipped(folder)
            path = shipped.path_in(folder) if is_current(shipped, last_step) else None
            steps = str(step_of(path) if path else last_step), str(last_step)
            stored = metadata.get("step"), metadata.get("last_step")
            if stored != steps or "behavior" not in metadata:
                return []
        return models

    def _of_model(self, model: "OnnxModel", actions: ActionChoice | None) -> LoadedPolicy:
        from unity_rl.onnx_export.runtime import OnnxPolicy

        def controller(spec: Spec) -> Controller:
            self._refuse_moved_sensors(model, spec)
            if mismatch := model.mismatch(spec):
                logger.warning("%s", mismatch)
            return Controller(OnnxPolicy(model, spec, actions, next(self._seeds)), explore=False)

        step = model.metadata.get("step", "")
        facts = int(step) if step.isdecimal() else None, model.check_actions(actions), str(model)
        return LoadedPolicy(
            model.metadata.get("behavior", ""), model.path, *facts, model.fits, controller
        )

    def _refuse_moved_sensors(self, model: "OnnxModel", spec: Spec) -> None:
        """Unity fills a model's inputs by place, so no score that reorders them would be true."""
        if len(model.sensor_names) != len(spec.sensors):  # another trainer's file has no names
            return
        pairs = zip(spec.sensors, model.sensor_names, strict=True)
        sensors = tuple(dataclasses.replace(sensor, name=name) for sensor, name in pairs)
        order = spec.sensor_order(dataclasses.replace(spec, sensors=sensors), self.renamed_sensors)
        if order != tuple(range(len(sensors))):
            raise InputError(
                f"{model.path} reads its sensors in the order {', '.join(model.sensor_names)}, "
                f"and this scene sends {', '.join(each.name for each in spec.sensors)}. Unity "
                "sorts them by name, and would swap the model's inputs. To write a model for this "
                "build, start the run again with --resume and this --env; it need not train."
            )

    def _of_checkpoint(self, selection: "Selection", epsilon: float | None) -> LoadedPolicy:
        from unity_rl.algorithms.registry import algorithm_type
        from unity_rl.runner.converting import for_scene
        from unity_rl.runner.hardware import torch_configured
        from unity_rl.runner.selection import load_policy

        self.stack.enter_context(torch_configured(1, self.seed))
        stored = selection.checkpoint
        settings = _with_epsilon(stored.settings, epsilon, stored.behavior)
        algorithm = algorithm_type(settings.name)

        def controller(spec: Spec) -> Controller:
            checkpoint = for_scene(selection.path, stored, spec)
            order = spec.sensor_order(checkpoint.spec, self.renamed_sensors)
            places = spec.in_order(order or ()).sensor_places
            if places != checkpoint.spec.sensor_places:
                logger.warning(
                    "This scene sends the sensors of '%s' in another order. They are matched by "
                    "name here, but Unity does not do that. To write a model for this build, "
                    "start the run again with --resume and this --env.",
                    checkpoint.behavior,
                )
            policy = load_policy(checkpoint)
            plain = algorithm.evaluation_controller(policy, settings, next(self._seeds))
            draws = selection.actions == "sampled"
            return dataclasses.replace(plain, explore=draws, sensor_places=places)

        def fits(spec: Spec) -> bool:
            try:
                trained = for_scene(selection.path, stored, spec).spec
            except InputError:
                return False
            return spec.sensor_order(trained, self.renamed_sensors) is not None

        made_for = "other sensors or actions"
        with contextlib.suppress(InputError):
            made_for = str(for_scene(selection.path, stored, None).spec)
        facts = stored.steps, selection.actions, made_for
        return LoadedPolicy(stored.behavior, selection.path, *facts, fits, controller)


def reached_lessons(run: Path, parameters: Mapping[str, Parameter]) -> Mapping[str, Any]:
    """As ``describe_lessons`` gives them, for the latest step of a run."""
    records = {folder: read_shipped(folder) for folder in behavior_folders(run)}
    states = [
        shipped.curriculum
        for folder, shipped in records.items()
        if is_current(shipped, latest_step(folder))
    ]
    if len(states) < len(records):
        from unity_rl.runner.selection import load_latest

        states += [each.curriculum for each in load_latest(run).values()]
    for folder in led_by_mlagents(run):
        from unity_rl.runner.converting import reached

        lessons, _ = reached(mlagents.read_latest(folder))
        states.append(describe_lessons(parameters, lessons))
    return furthest(states)


def _with_epsilon(settings: LearningSettings, epsilon: float | None, name: str) -> LearningSettings:
    if epsilon is None:
        return settings
    if not isinstance(settings, DQNSettings):
        logger.warning("evaluation_epsilon has no effect on '%s': it is not DQN.", name)
        return settings
    exploration = settings.exploration.model_copy(update={"evaluation_epsilon": epsilon})
    return settings.model_copy(update={"exploration": exploration})
