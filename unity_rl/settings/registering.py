"""Algorithms that users bring, and their options."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings
from unity_rl.settings.explaining import describe_value

_METHODS = ("learn", "state_dict", "load_state_dict")
_KINDS: dict[type, Any] = {bool: bool, int: int | float, float: float}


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
    signature = inspect.signature(algorithm)
    try:
        signature.bind("policy", **settings.options)
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[1:]) or "none"
        raise InputError(f"algorithm.options: {error}. There are: {names}.") from error
    options: dict[str, Any] = dict(settings.options)
    for name in options.keys() & signature.parameters.keys():
        kind = _KINDS.get(type(signature.parameters[name].default))
        try:
            if kind and isinstance(options[name], str):
                options[name] = TypeAdapter(kind).validate_python(options[name])
        except ValidationError as error:
            key = f"algorithm.options.{name}"
            raise InputError(describe_value(error.errors()[-1], key)) from error
    return algorithm, options
