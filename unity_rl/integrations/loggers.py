"""Callbacks that copy a run's curves and settings to Weights & Biases or to MLflow."""

import contextlib
import importlib
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from unity_rl.errors import InputError, install_command
from unity_rl.runner.metrics import Metrics
from unity_rl.runner.trainer import BehaviorTrainer, Callback
from unity_rl.settings.private import conceal
from unity_rl.settings.yaml_text import dotted

_NO_TELEMETRY = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}

logger = logging.getLogger(__name__)


def _library(package: str) -> ModuleType:
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f"{package} is not installed. Run: {install_command(package)}") from error


class _Logger(Callback):
    """A failure at the start stops the run. A later one costs only points of the curves."""

    _has_warned = False

    def _public_settings(self) -> dict[str, Any]:
        """Without the user's paths."""
        settings = self.run.settings
        return dotted(conceal(settings, settings["env"], keeps_record=False).items())

    @contextlib.contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                logger.warning("%s failed, and training goes on: %s", type(self).__name__, error)
            self._has_warned = True


class WandbCallback(_Logger):
    def __init__(self, **options: Any) -> None:
        """The options are those of ``wandb.init``."""
        self._wandb = _library("wandb")
        self._options = options
        self._run: Any = None

    def on_training_start(self) -> None:
        # By default it would also send the console, the command line, paths and git's state.
        private = {"console": "off", "x_disable_meta": True, "disable_git": True}
        defaults = {
            "project": "unity-rl",
            "name": self.run.path.name,
            "settings": private | {"save_code": False, "x_save_requirements": False},
            "reinit": "create_new",
        }
        self._run = self._wandb.init(**defaults | self._options)
        self._run.config.update(self._public_settings(), allow_val_change=True)

    def on_behavior_start(self, trainer: BehaviorTrainer) -> None:
        """Behaviours count their own steps, and a run of theirs has only one counter."""
        if self._run:
            with self._warning_of_failure():
                name = trainer.name.replace("*", "_")
                self._run.define_metric(f"{name}/*", step_metric=f"{name}/Step")

    def on_metrics(self, trainer: BehaviorTrainer, metrics: Metrics) -> None:
        if self._run:
            with self._warning_of_failure():
                name = trainer.name.replace("*", "_")
                values = {**metrics.scalars, "Step": metrics.step}
                self._run.log({f"{name}/{tag}": value for tag, value in values.items()})

    def on_run_end(self, summary: Mapping[str, Any]) -> None:
        run, self._run = self._run, None
        if run:
            with self._warning_of_failure():
                run.config.update(self._public_settings(), allow_val_change=True)
                run.summary.update({key: summary[key] for key in ("status", "warnings")})
                run.finish(exit_code=int(summary["status"] == "failed"))


class MLflowCallback(_Logger):
    def __init__(self, experiment: str = "unity-rl", tracking_uri: str | None = None) -> None:
        self._mlflow = _library("mlflow")
        self._experiment = experiment
        self._tracking_uri = tracking_uri
        self._id: str | None = None

    def on_training_start(self) -> None:
        client = self._client = self._mlflow.MlflowClient(self._tracking_uri)
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        self._id = client.create_run(experiment, run_name=self.run.path.name).info.run_id
        self._logged: set[str] = set()
        self._log_settings(is_final=False)

    def on_metrics(self, trainer: BehaviorTrainer, metrics: Metrics) -> None:
        if self._id:
            with self._warning_of_failure():
                point, now = self._mlflow.entities.Metric, int(1000 * time.time())
                points = [
                    point(_mlflow_key(f"{trainer.name}/{tag}"), value, now, metrics.step)
                    for tag, value in metrics.scalars.items()
                ]
                self._client.log_batch(self._id, metrics=points)

    def on_run_end(self, summary: Mapping[str, Any]) -> None:
        if self._id:
            with self._warning_of_failure():
                self._log_settings(is_final=True)  # now with what auto has chosen
                if warnings := [each["message"] for each in summary["warnings"]]:
                    self._client.set_tag(self._id, "warnings", "\n".join(warnings)[:5000])
                states = {"failed": "FAILED", "stopped": "KILLED"}
                self._client.set_terminated(self._id, states.get(summary["status"], "FINISHED"))
        self._id = None

    def _log_settings(self, is_final: bool) -> None:
        """MLflow refuses a second value, so those that a callback may change wait for the end."""
        settings = {
            _mlflow_key(key): each
            for key, each in self._public_settings().items()
            if is_final or not key.startswith("environment_parameters")
        }
        new = [key for key in settings if key not in self._logged]
        self._logged.update(new)
        parameters = [self._mlflow.entities.Param(key, str(settings[key])[:500]) for key in new]
        self._client.log_batch(self._id, params=parameters)


def _mlflow_key(name: str) -> str:
    """MLflow may use a key as a path, and refuses one with other characters or odd parts."""
    parts = (re.sub(r"[^\w .-]", "_", part).strip(". ") or "_" for part in name[:240].split("/"))
    return "/".join(parts)
