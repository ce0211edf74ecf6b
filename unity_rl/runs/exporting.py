"""From a run's checkpoints to its ONNX files."""

import logging
from collections.abc import Iterable
from pathlib import Path

from unity_rl.errors import RunError
from unity_rl.storage.checkpoints import Checkpoint, choose_checkpoints, load_first_sound
from unity_rl.storage.folder import is_folder_of, model_path, replacing, safe_name
from unity_rl.storage.ranking import ranked

logger = logging.getLogger(__name__)


def run_export(run: Path, choice: str) -> dict[str, str]:
    """The file of each behaviour."""
    models = {}
    for path, checkpoint in choose_checkpoints(run, choice).items():
        name, folder = checkpoint.behavior, path.absolute().parent
        name = folder.name if is_folder_of(name, folder) else safe_name(name)
        models[checkpoint.behavior] = _export(checkpoint, run.absolute() / name)
    return models


def export_or_warn(run: Path, behavior_folders: Iterable[Path]) -> dict[str, str]:
    """From the latest checkpoints. These are safe by now, so a failure need not fail the run."""
    models = {}
    for folder in filter(ranked, behavior_folders):
        try:
            _, checkpoint = load_first_sound(folder)
            models[checkpoint.behavior] = _export(checkpoint, folder)
        except Exception as error:
            logger.warning('%s To try again: unity-rl export "%s"', error, run)
    return models


def _export(checkpoint: Checkpoint, behavior_folder: Path) -> str:
    path = model_path(behavior_folder)
    try:
        from unity_rl.shipping import model  # even a broken install of onnx must not cost a run

        contents = model.build_model(checkpoint.policy(), checkpoint.spec).SerializeToString()
        with replacing(path) as file:
            file.write(contents)
    except Exception as error:
        raise RunError(
            f"Cannot export {path}: {type(error).__name__}: {error}. The checkpoints are intact."
        ) from error
    logger.info("Exported step %s to %s", f"{checkpoint.steps:,}", path)
    return str(path)
