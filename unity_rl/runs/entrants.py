"""Saved policies, ready to play: a run's checkpoints, or an ONNX model.

Each kind imports only its own libraries, which shortens start-up.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from unity_rl.errors import InputError
from unity_rl.experience.collector import Controller
from unity_rl.settings.algorithms import DqnSettings, LearningSettings
from unity_rl.steps import Spec
from unity_rl.storage.ranking import ranked

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entrant:
    made_for: str  # its observations and actions, in words
    fits: Callable[[Spec], bool]
    controller: Callable[[Spec], Controller]
    lessons: Mapping[str, int] | None = None  # that its curricula had reached, if that is known


@contextlib.contextmanager
def checkpoint_entrants(
    run: Path, choice: str, seed: int, epsilon: float | None
) -> Iterator[dict[str, Entrant]]:
    import torch

    from unity_rl.algorithms.registry import algorithm_type
    from unity_rl.runs.hardware import torch_configured
    from unity_rl.storage.checkpoints import Checkpoint, choose_checkpoints, load_checkpoints

    def entrant(checkpoint: Checkpoint) -> Entrant:
        settings = _with_epsilon(checkpoint.settings, epsilon, checkpoint.behavior)
        algorithm = algorithm_type(settings.name)
        controller = algorithm.evaluation_controller(checkpoint.policy(), settings, seed)
        lessons = checkpoint.curriculum.get("lessons")
        return Entrant(str(checkpoint.spec), checkpoint.spec.fits, lambda spec: controller, lessons)

    chosen = {each.behavior: each for each in choose_checkpoints(run, choice).values()}
    if choice not in ("best", "latest") and sum(map(bool, map(ranked, run.glob("*/")))) > 1:
        latest = {each.behavior: each for each in load_checkpoints(run).values()}
        if len(latest) > 1 and chosen.keys().isdisjoint(latest):
            raise InputError(
                f"{choice} is a policy for {', '.join(map(repr, chosen))}, and this run has "
                f"{', '.join(map(repr, latest))}. Give the run that it belongs to."
            )
        chosen = latest | chosen if len(latest) > 1 else chosen
    with torch_configured(1, seed, torch.device("cpu")):
        yield {name: entrant(each) for name, each in chosen.items()}


@contextlib.contextmanager
def model_entrants(path: Path, seed: int, epsilon: float | None) -> Iterator[dict[str, Entrant]]:
    import onnxruntime

    from unity_rl.shipping.runtime import OnnxModel, OnnxPolicy

    if epsilon is not None:
        logger.warning("evaluation_epsilon has no effect on an ONNX model.")
    onnxruntime.set_seed(seed)
    model = OnnxModel(path)

    def controller(spec: Spec) -> Controller:
        return Controller(OnnxPolicy(model, spec), explore=False)

    yield {path.stem: Entrant(str(model), model.fits, controller)}


def _with_epsilon(settings: LearningSettings, epsilon: float | None, name: str) -> LearningSettings:
    if epsilon is None:
        return settings
    if not isinstance(settings, DqnSettings):
        logger.warning("evaluation_epsilon has no effect on '%s': it is not DQN.", name)
        return settings
    exploration = settings.exploration.model_copy(update={"evaluation_epsilon": epsilon})
    return settings.model_copy(update={"exploration": exploration})
