"""``training_status.json``, which lists a run's models in the format of mlagents-learn."""

import contextlib
import json
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unity_rl._version import __version__
from unity_rl.settings.private import is_plain_folder
from unity_rl.storage.folder import RunFolder, model_path, numbered_model_path
from unity_rl.storage.mlagents import LATEST, STATUS, is_from_mlagents
from unity_rl.storage.ranking import ranked, read_shipped, step_of

_FORMAT = {"stats_format_version": "0.3.0", "mlagents_version": "1.1.0"}  # the release that has it


class TrainingStatus:
    """Each behaviour's saver updates it, on a thread of its own."""

    def __init__(self, run: RunFolder, results_dir: str, torch_version: str) -> None:
        self._run = run
        # Its paths start from the working folder. Any other results_dir may be private.
        shown = results_dir if is_plain_folder(results_dir) else "results"
        self._prefix = Path(shown, run.path.name)
        self._metadata = _FORMAT | {"torch_version": torch_version, "unity_rl_version": __version__}
        self._sections: dict[str, dict[str, Any]] = {}
        self._rewards: dict[tuple[str, int], float | None] = {}  # by behaviour and step
        self._mutex = threading.Lock()
        if run.resumed and not is_from_mlagents(run.path / STATUS):
            with contextlib.suppress(Exception):  # it may be missing, or hold anything
                for name, section in json.loads((run.path / STATUS).read_bytes()).items():
                    self._sections[name] = dict(section)
                    for entry in section.get("checkpoints", ()):
                        self._rewards[name, entry["steps"]] = entry["reward"]

    def note_save(
        self,
        behavior: str,
        steps: int,
        reward: float | None,
        elo: float | None,
        lessons: Mapping[str, int],
    ) -> None:
        with self._mutex:
            self._rewards[behavior, steps] = reward if math.isfinite(reward or 0) else None
            self._sections[behavior] = {} if elo is None else {"elo": elo}
            for parameter, lesson in lessons.items():
                self._sections.setdefault(parameter, {})["lesson_num"] = lesson

    def write(self, behavior: str, folder: Path) -> None:
        """With that behaviour's checkpoints and models as they are on the disk now."""
        models = {path: numbered_model_path(folder, step_of(path)) for path in ranked(folder)}
        listed = [self._entry(behavior, *pair) for pair in models.items() if pair[1].is_file()]
        if (folder / LATEST).exists():  # mlagents-learn can resume here, and prunes what is listed
            listed = [entry | {"auxillary_file_paths": []} for entry in listed]
        found: dict[str, Any] = {"checkpoints": listed}
        shipped = read_shipped(folder)
        if shipped and (path := shipped.path_in(folder)) and model_path(folder).is_file():
            found["final_checkpoint"] = self._entry(behavior, path, model_path(folder))
        with self._mutex:
            self._sections.setdefault(behavior, {}).update(found)
            self._sections["metadata"] = self._sections.pop("metadata", {}) | self._metadata
            self._run.write_text(STATUS, json.dumps(self._sections, indent=4) + "\n")

    def _entry(self, behavior: str, checkpoint: Path, model: Path) -> dict[str, Any]:
        def shown(path: Path) -> str:
            return (self._prefix / path.relative_to(self._run.path)).as_posix()

        return {
            "steps": step_of(checkpoint),
            "file_path": shown(model),
            "reward": self._rewards.get((behavior, step_of(checkpoint))),
            "creation_time": checkpoint.stat().st_mtime,
            "auxillary_file_paths": [shown(checkpoint)],  # so spelled there
        }
