"""The ``report`` command: gathering what its page shows, with a clip where there is a camera."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from unity_rl.errors import InputError, StoppedError, UnityRLError
from unity_rl.storage.folder import model_path
from unity_rl.storage.listing import list_runs
from unity_rl.storage.run_settings import settings_to_show
from unity_rl.viz.plotting import read_run
from unity_rl.viz.report import Clip, write_report

CLIP_DECISIONS = 300
_MOST_CLIPS = 6

logger = logging.getLogger(__name__)


def run_report(
    runs: Sequence[Path], out: Path, record: Callable[[Path, Path], object] | None, has_env: bool
) -> None:
    """``record`` plays a run, and writes its video to the second path. With ``has_env`` it plays
    a game that the user has named, and not the run's own."""
    rows = list_runs(runs, hides_paths=True)
    listed = [Path(each) for each in dict.fromkeys(row["run"] for row in rows)]
    curves, clips = [], {}
    for run in listed:
        with contextlib.suppress(InputError):  # it has no points yet
            curves.append(read_run(run, "steps"))
    for number, run in enumerate(filter(_has_camera, listed) if record else ()):
        settings = settings_to_show(run)
        if number >= _MOST_CLIPS:
            clips[str(run)] = Clip(None, f"A report has {_MOST_CLIPS} clips at most.")
        elif settings and settings.kind == "editor" and not has_env:
            clips[str(run)] = Clip(None, "It was trained in the Editor.")
        elif record:
            clips[str(run)] = _clip(run, record)
    write_report(rows, curves, clips, out)


def _has_camera(run: Path) -> bool:
    from unity_rl.onnx_export.runtime import OnnxModel

    for folder in run.glob("*/"):
        with contextlib.suppress(InputError):
            shapes = OnnxModel(model_path(folder)).describe()["inputs"].values()
            if any(len(shape) == 4 for shape in shapes):
                return True
    return False


def _clip(run: Path, record: Callable[[Path, Path], object]) -> Clip:
    logger.info("Playing %s for its clip.", run)
    with tempfile.TemporaryDirectory() as folder:
        try:
            record(run, video := Path(folder, "clip.mp4"))
            return Clip(video.read_bytes())
        except StoppedError:
            raise
        except (UnityRLError, FileNotFoundError) as error:
            logger.warning("There is no clip of %s. %s", run, error)
            return Clip(None, "Its game could not be played.")  # the error may hold private paths
