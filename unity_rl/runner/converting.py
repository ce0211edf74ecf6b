"""Turning a checkpoint of mlagents-learn into one of ours.

Its file holds no spec, so this can take two steps. An *outline* is a ``Checkpoint`` with all but
the spec and the weights, and those are added once the shapes of the sensors are known.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from pydantic import TypeAdapter

from unity_rl.algorithms.base import Algorithm, Context
from unity_rl.algorithms.registry import algorithm_type
from unity_rl.errors import InputError
from unity_rl.models.mlagents_weights import implied_settings, trained_spec
from unity_rl.settings.algorithms import AlgorithmSettings, LearningSettings
from unity_rl.settings.yaml_text import merged
from unity_rl.storage import mlagents
from unity_rl.storage.checkpoints import Checkpoint
from unity_rl.storage.events import ELO_TAG, LESSON_PREFIX, read_scalars
from unity_rl.storage.folder import model_path
from unity_rl.storage.mlagents import MLAgentsCheckpoint
from unity_rl.types import Spec

_AS_TRAINED = {"activation": "silu", "normalize_rewards": False}


def outline(
    saved: MLAgentsCheckpoint,
    settings: LearningSettings | None = None,
    spec: Spec | None = None,
    normalizes: bool = True,
) -> Checkpoint:
    """Its settings are those that the weights imply, and otherwise those given."""
    with _naming(saved):
        implied = implied_settings(saved.modules, spec)
    data = _AS_TRAINED | {"normalize_observations": normalizes}
    if settings and settings.name == implied["name"]:
        data = settings.model_dump(mode="json")
    settings = TypeAdapter(AlgorithmSettings).validate_python(merged(data, implied))
    counts = {"transitions": saved.steps, "updates": saved.updates}
    facts = saved.behavior, Spec((), 0), settings, saved.steps, 0
    return Checkpoint(*facts, [], counts, scoring={"since": saved.steps})


def is_outline(checkpoint: Checkpoint) -> bool:
    return "policy" not in checkpoint.algorithm


def completed(outline: Checkpoint, saved: MLAgentsCheckpoint, algorithm: Algorithm) -> Checkpoint:
    """The weights pass through ``algorithm``, which is new and has their shapes."""
    with _naming(saved):
        algorithm.load_mlagents(saved.modules)
    self_play = outline.self_play
    if self_play:  # mlagents-learn saves no snapshots
        first = {"weights": algorithm.policy.flat_weights(), "elo": self_play["elo"]}
        turn = {"turn": {}, "steps_in_turn": 0, "steps_since_snapshot": 0}
        self_play = self_play | turn | {"snapshots": [first]}
    return dataclasses.replace(
        outline,
        spec=algorithm.context.spec,
        algorithm=algorithm.state_dict() | outline.algorithm,
        random=algorithm.random_state(),
        self_play=self_play,
    )


def for_scene(
    path: Path, checkpoint: Checkpoint, scene: Spec | None, normalizes: bool = True
) -> Checkpoint:
    """Complete an outline. The ``scene``, if any, may differ from the one that it played.

    Weights that read no vector fit either value of ``normalize_observations``, and get this one.
    """
    if not is_outline(checkpoint):
        return checkpoint
    saved = mlagents.read_checkpoint(path)
    spec = spec_of(saved, scene)
    checkpoint = outline(saved, spec=spec, normalizes=normalizes)
    settings = checkpoint.settings
    if settings.name == "sac":  # its replay is never used
        settings = settings.model_copy(update={"replay_size": 2 * settings.batch_size})
    with torch.random.fork_rng(devices=[]):
        context = Context(spec, torch.device("cpu"), 1, 0, 0, 0, behavior=saved.behavior)
        return completed(checkpoint, saved, algorithm_type(settings.name)(context, settings))


def spec_of(saved: MLAgentsCheckpoint, scene: Spec | None) -> Spec:
    """The one that it was trained with."""
    with _naming(saved):
        return trained_spec(saved.modules, scene, _input_shapes(saved))


def reached(saved: MLAgentsCheckpoint) -> tuple[dict[str, int], float | None]:
    """The lesson of each parameter, and the behaviour's Elo, as far as its run tells them.

    After a kill, TensorBoard's last points are later than the status file.
    """
    folder = saved.path.parent
    status = mlagents.read_status(folder.parent)
    own, lessons = status.get(folder.name, {}), {}
    for name, each in status.items():
        if isinstance(number := each.get("lesson_num"), int) and number >= 0:
            lessons[name] = number
    elo, final = own.get("elo"), own.get("final_checkpoint")
    if not (isinstance(final, Mapping) and final.get("steps") == saved.steps):
        for tag, points in read_scalars(folder).items():
            values = [point.value for point in points if point.step <= saved.steps]
            if values and tag == ELO_TAG:
                elo = values[-1]
            elif values and tag.startswith(LESSON_PREFIX) and 0 <= values[-1] < 2**31:
                lessons[tag.removeprefix(LESSON_PREFIX)] = round(values[-1])
    return lessons, float(elo) if isinstance(elo, int | float) and abs(elo) < 1e9 else None


def _input_shapes(saved: MLAgentsCheckpoint) -> list[list[int]] | None:
    """Of the sensors in the model of that step, or else in the behaviour's last model."""
    from unity_rl.onnx_export.runtime import OnnxModel

    folder = saved.path.absolute().parent
    own = saved.path.with_suffix(".onnx"), folder / f"{saved.behavior}-{saved.steps}.onnx"
    for path in (*own, model_path(folder)):
        with contextlib.suppress(InputError):
            inputs = OnnxModel(path).describe()["inputs"]
            names = (f"obs_{number}" for number in range(len(inputs)))
            return [inputs[name][1:] for name in names if name in inputs]
    return None


@contextlib.contextmanager
def _naming(saved: MLAgentsCheckpoint) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {saved.path}. {error}") from error
