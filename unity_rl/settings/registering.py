"""Algorithms that users bring, and their options."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings
from unity_rl.settings.explaining import describe_value
from unity_rl.settings.fields import Integer

_METHODS = ("learn", "state_dict", "load_state_dict")


def register(name: str, algorithm: type) -> None:
    if not isinstance(name, str) or not name or name in SETTINGS_OF:
        raise InputError(f"An algorithm needs a name of its own, and {name!r} is none.")
    if missing := [each for each in _METHODS if not callable(getattr(algorithm, each, None))]:
        raise InputError(f"The algorithm '{name}' needs the methods {', '.join(missing)}.")
    REGISTERED[name] = algorithm


def registered_with_options(settings: CustomSettings) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Values from a file are text, so each is given the type of its argument's default."""
    if settings.name not in REGISTERED:
        raise InputError(
            f"There is no algorithm '{settings.name}'. To train with one of your own, call "
            "unity_rl.register_algorithm before unity_rl.train."
        )
    algorithm = REGISTERED[settings.name]
    _, *arguments = inspect.signature(algorithm).parameters.values()
    defaults = {each.name: each.default for each in arguments}
    options = {}
    for name, value in settings.options.items():
        key = f"algorithm.options.{name}"
        if name not in defaults:
            raise InputError(
                f"unknown setting '{key}'. There are: {', '.join(defaults) or 'none'}."
            )
        kinds: dict[type, Any] = {bool: bool, int: Integer, float: float}
        try:
            options[name] = TypeAdapter(kinds.get(type(defaults[name]), Any)).validate_python(value)
        except ValidationError as error:
            raise InputError(describe_value(error.errors()[0], key)) from error
    return algorithm, options
