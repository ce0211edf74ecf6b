"""The callbacks of the user's program: what they may do to a run, and what their failure does."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from unity_rl.errors import InputError
from unity_rl.runner.context import RunContext
from unity_rl.runner.trainer import Callback
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.resolving import fixed_parameters

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


class RunControl:
    """A callback's ``self.run``. The loop acts on it after the present round of decisions."""

    def __init__(self, context: RunContext) -> None:
        self.path = context.folder.path
        self.is_stopping = False
        self.failure: BaseException | None = None
        self.new_parameters: dict[str, Parameter] = {}
        self._settings = context.settings
        self._curriculum = context.curriculum

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings.to_dict()

    @property
    def lessons(self) -> dict[str, int]:
        """The present one of each parameter that has a curriculum."""
        parameters, lessons = self._settings.environment_parameters, self._curriculum.lessons
        return {name: lessons[name] for name, each in parameters.items() if each.curriculum}

    def stop(self) -> None:
        self.is_stopping = True

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Each is a number or a sampler, as in a config."""
        if self._settings.kind == "gym":
            raise InputError("A Gymnasium task has no environment parameters to set.")
        known = self._settings.environment_parameters
        for name, parameter in fixed_parameters(parameters).items():
            if name in known and known[name].curriculum:
                raise InputError(
                    f"'{name}' follows a curriculum, so a callback cannot set it. Remove that "
                    "curriculum from the config."
                )
            self.new_parameters[name] = parameter


class GuardedCallback(Callback):
    """An exception must not cut a save short. It stops the run, and ``train`` raises it last."""

    def __init__(self, callback: Callback, run: RunControl) -> None:
        self.run = callback.run = run
        for name in _HOOKS:
            setattr(self, name, functools.partial(self._call, getattr(callback, name)))

    def _call(self, hook: Any, *arguments: Any) -> None:
        try:
            hook(*arguments)
        except KeyboardInterrupt:  # the way out of a hang
            raise
        except BaseException as error:
            self.run.failure = self.run.failure or error
            self.run.stop()


def check_callbacks(callbacks: Sequence[Any]) -> None:
    is_list = isinstance(callbacks, Sequence)
    if not is_list or not all(isinstance(each, Callback) for each in callbacks):
        raise InputError(
            "callbacks must be a list of objects whose class is a subclass of unity_rl.Callback, "
            "as in callbacks=[MyCallback()]."
        )
    for each in callbacks:
        own = (vars(kind) for kind in type(each).__mro__)
        for name in {name for names in own for name in names if name.startswith("on_")}:
            if name not in _HOOKS:
                raise InputError(
                    f"{type(each).__name__}.{name} would never be called. The methods that a run "
                    f"calls are {', '.join(_HOOKS)}."
                )
