"""What ML-Agents' tools expect in a run's folder: a model for each checkpoint, a status file, and
``behaviors`` in the configuration. Training needs none of them, so a failure is only a warning."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from unity_rl.errors import InputError
from unity_rl.models.policy import Policy
from unity_rl.runner.context import RunContext
from unity_rl.runner.trainer import BehaviorTrainer, Callback
from unity_rl.settings.mlagents.describing import behaviors_section
from unity_rl.settings.yaml_text import to_yaml
from unity_rl.storage.folder import CONFIGURATION, is_our_model, numbered_model_path, write_bytes
from unity_rl.storage.mlagents import STATUS
from unity_rl.storage.ranking import step_of
from unity_rl.storage.status import TrainingStatus

_COMMENT = "# This section describes the run to ML-Agents' tools. Editing it changes nothing.\n"

logger = logging.getLogger(__name__)


class MLAgentsFilesCallback(Callback):
    def __init__(self, context: RunContext, resumed: Iterable[str]) -> None:
        """``resumed`` are the behaviours that appeared in earlier launches."""
        self._context = context
        self._run = context.folder
        self._behaviors = set(resumed)
        self._status = TrainingStatus(self._run, context.settings.results_dir, torch.__version__)
        self._policies: dict[str, Policy] = {}  # which only the savers' threads use
        self._has_warned = False

    def on_behavior_start(self, trainer: BehaviorTrainer) -> None:
        self._behaviors.add(trainer.name)
        section = behaviors_section(self._context.settings, self._behaviors)
        # The last line shows that the file is whole.
        *lines, last = self._run.settings_files[CONFIGURATION].splitlines(keepends=True)
        own = itertools.takewhile(lambda line: line != _COMMENT, lines)
        text = "".join([*own, _COMMENT, to_yaml(section), last])
        with self._warning_of_failure(self._run.path / CONFIGURATION):
            self._run.change_settings_file(CONFIGURATION, text)

    def on_save(self, trainer: BehaviorTrainer) -> None:
        algorithm, checkpoint = trainer.algorithm, trainer.last_saved
        assert checkpoint
        model = numbered_model_path(trainer.folder, step_of(checkpoint))
        lessons = dict(self._context.curriculum.lessons)
        facts = trainer.name, trainer.steps, trainer.mean_return, trainer.elo, lessons

        def write() -> None:
            with self._warning_of_failure(model):
                self._write_model(trainer, weights, step_of(checkpoint), model)
            self._status.note_save(*facts)
            self._write_status(trainer)

        with self._warning_of_failure(model):
            if trainer.name not in self._policies:
                # Making one draws from torch's generator, which all threads share.
                with torch.random.fork_rng(devices=[]):
                    policy = algorithm.make_policy(trainer.spec, algorithm.settings)
                self._policies[trainer.name] = policy
            weights = copy.deepcopy(algorithm.averaged_state())
            trainer.saver.once_written(checkpoint, write)

    def on_behavior_end(self, trainer: BehaviorTrainer) -> None:
        """Only now is it known which checkpoint has shipped."""
        is_saved = trainer.last_saved and trainer.saver.is_on_disk(trainer.last_saved)
        if is_saved and not self._run.is_replacing:
            self._write_status(trainer)

    def _write_model(
        self, trainer: BehaviorTrainer, weights: dict[str, Any], step: int, path: Path
    ) -> None:
        from unity_rl.onnx_export.model import build_model  # a broken onnx must not cost a run

        if path.exists() and not is_our_model(path):
            return
        policy = self._policies[trainer.name]
        policy.load_state_dict(weights)
        metadata = {"run": self._run.path.name, "behavior": trainer.name, "step": str(step)}
        with contextlib.suppress(InputError):  # the run began by saying that Unity cannot run it
            model = build_model(
                policy,
                trainer.spec,
                deterministic=trainer.settings.deterministic,
                metadata=metadata,
            )
            write_bytes(path, model.SerializeToString())

    def _write_status(self, trainer: BehaviorTrainer) -> None:
        with self._warning_of_failure(self._run.path / STATUS):
            self._run.check_in_place()
            self._status.write(trainer.name, trainer.folder)

    @contextlib.contextmanager
    def _warning_of_failure(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:  # the folder has gone, and the next save makes it again
            pass
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
                logger.warning("%s was not written: %s. Training does not need it.", path, reason)
