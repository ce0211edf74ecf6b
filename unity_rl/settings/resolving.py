"""What a loaded config leaves open, because it depends on the command, the program or the scene.

Those are the settings of an evaluation, the options of a registered algorithm, and whether the
config fits each behaviour that appears.
"""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from unity_rl.errors import InputError
from unity_rl.settings.algorithms import REGISTERED, SETTINGS_OF, CustomSettings
from unity_rl.settings.explaining import describe_value, is_typo
from unity_rl.settings.fields import Scope, unused_settings
from unity_rl.settings.loading import load_settings, settings_from, warn_of_unused
from unity_rl.settings.mlagents.translating import NOT_FROM_THE_FILE
from unity_rl.settings.parameters import Parameter
from unity_rl.settings.run import (
    GYM_COPIES,
    RESTART_SETTINGS,
    EnvSettings,
    RunSettings,
    env_kind,
    evaluation_seed,
)
from unity_rl.types import Spec

logger = logging.getLogger(__name__)

_EPSILON = "algorithm.exploration.evaluation_epsilon"
# A capture frame rate unties game time from the clock, so 0 is part of normal speed.
NORMAL_SPEED = {"time_scale": 1, "capture_frame_rate": 0, "target_frame_rate": 60}
WINDOW = {"graphics": True, "width": 1280, "height": 720}
_METHODS = ("learn", "state_dict", "load_state_dict")
_TYPE_BY_DEFAULT: dict[type, Any] = {bool: bool, int: int | float, float: float}
_IF_THERE_ARE_TWO = (
    " If these are two behaviours, list both under per_behavior (or under behaviors, in a file "
    "for mlagents-learn)."
)


def env_settings(base: dict[str, Any], overrides: Mapping[str, Any]) -> EnvSettings:
    settings = settings_from(EnvSettings, base, overrides)
    warn_of_unused(settings)
    return settings


def fixed_parameters(parameters: Mapping[str, Any]) -> dict[str, Parameter]:
    """What a program gives to ``set_parameters``."""
    checked = env_settings({"environment_parameters": dict(parameters)}, {}).environment_parameters
    if any(each.curriculum for each in checked.values()):
        raise InputError(
            "set_parameters takes numbers and samplers, not a curriculum. Only the config of "
            "unity_rl.train can have lessons."
        )
    return checked


def take_epsilon(overrides: dict[str, Any]) -> float | None:
    """Remove the one setting of an algorithm that evaluation has, and check it."""
    if (epsilon := overrides.pop(_EPSILON, None)) is None:
        return None
    checked = load_settings({"algorithm": {"name": "dqn"}}, {_EPSILON: epsilon})
    return checked.to_dict()["algorithm"]["exploration"]["evaluation_epsilon"]


def evaluation_settings(
    trained: RunSettings | None,
    overrides: Mapping[str, Any],
    episodes: int,
    render: bool,
    recording: bool,
) -> EnvSettings:
    """Those that trained the policy, if they are known, for one player or a few copies."""
    trained = trained or RunSettings()
    base = trained.model_dump(
        include=set(EnvSettings.model_fields) - {"num_envs", "base_port", "lockstep"}
    )
    base["seed"] = evaluation_seed(trained.seed)
    kind = env_kind(overrides.get("env", trained.env))
    if kind != trained.kind:  # they were meant for another kind of player
        base |= {"env_args": (), "engine": {}}
        base = {key: value for key, value in base.items() if key not in RESTART_SETTINGS}
    if kind == "gym":
        del base["environment_parameters"], base["num_areas"]
        base["num_envs"] = 1 if render or recording else min(episodes, GYM_COPIES)
    else:  # Unity plays on after a cut, so that would score only a part of each episode
        del base["max_episode_steps"], base["gym_image_layout"]
    if kind in ("build", "standin"):  # a score without the episodes that crashed would be false
        base["max_restarts"] = 0
    if kind == trained.kind == "editor":
        base["base_port"] = trained.base_port
    if render and kind in ("build", "editor"):
        base["engine"] |= NORMAL_SPEED
    if render and kind == "build":
        base["engine"] |= WINDOW

    settings = env_settings(base, overrides)
    _check_parameters(trained, settings)
    if render and kind == "build" and not settings.engine.graphics:
        raise InputError("--render needs graphics. Leave out --no-graphics.")
    return settings


def _check_parameters(trained: RunSettings, now: EnvSettings) -> None:
    known = trained.environment_parameters
    for name in now.environment_parameters.keys() - known.keys() if known else ():
        logger.warning(
            "The run never set the parameter '%s', only %s. Check the name, since a scene "
            "ignores one that it does not read.",
            *(name, ", ".join(map(repr, known))),
        )


def register(name: str, algorithm: type) -> None:
    if not isinstance(name, str) or not name or name in SETTINGS_OF:
        raise InputError(
            f"An algorithm needs a name of its own, and {name!r} is empty, taken or not text."
        )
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
        raise InputError(f"algorithm.options: {error}. The options are: {names}.") from error
    options: dict[str, Any] = dict(settings.options)
    for name in options.keys() & signature.parameters.keys():
        kind = _TYPE_BY_DEFAULT.get(type(signature.parameters[name].default))
        try:
            if kind and isinstance(options[name], str):
                options[name] = TypeAdapter(kind).validate_python(options[name])
        except ValidationError as error:
            key = f"algorithm.options.{name}"
            raise InputError(describe_value(error.errors()[-1], key)) from error
    return algorithm, options


def refuse_if_all_frozen(settings: RunSettings, scene: Collection[str] = ()) -> None:
    """Of the behaviours in the ``scene`` or, until that is known, of any that it could have."""
    possible = settings.every_behavior[settings.listed_behaviors_only :]
    behaviors = list(map(settings.for_behavior, scene)) or possible
    if behaviors and all(each.is_frozen for each in behaviors):
        names = ", ".join(map(repr, scene))
        raise InputError(
            f"Every behaviour {f'that appeared ({names}) ' * bool(scene)}is frozen, by frozen: "
            "true or by a max_steps or learning_rate of 0, so nothing would learn. Unfreeze one, "
            "or add --inference to play without learning."
        )


def refuse_misspelt_behavior(
    name: str, known: Collection[str], listed: Collection[str], watched: Collection[str]
) -> None:
    """Stop if the config has a name that is nearly this behaviour's, and is no known one's.

    ``listed`` are those under ``per_behavior``, and ``watched`` those that a curriculum waits for.
    Any other name may be that of a behaviour which has yet to appear.
    """
    for subject, names in (("The config lists", listed), ("A curriculum waits for", watched)):
        for typed in (each for each in names if each not in known):
            plain = typed.partition("?team=")[0]
            is_same, is_close = plain.casefold() == name.casefold(), is_typo(plain, name)
            if is_same or (is_close and not (typed in listed and name in listed)):
                advice = "" if is_same else _IF_THERE_ARE_TWO
                raise InputError(
                    f"{subject} '{typed}', but the scene's behaviour is '{name}'. Write the name "
                    f"as the scene does, letter case included.{advice}"
                )
            if is_close:
                logger.warning(
                    "%s '%s', which has not appeared. Is '%s' meant?", subject, typed, name
                )


def warn_of_unused_in_scene(settings: RunSettings, behavior: str, spec: Spec) -> None:
    """Name the changed settings that this behaviour's sensors and actions have no use for."""
    algorithm = settings.for_behavior(behavior).algorithm
    for key, reason in unused_settings(Scope(algorithm, spec=spec)).items():
        # A file for mlagents-learn sets some whatever the scene, and normalize is off by default.
        if not (settings.mlagents_logs and key in (*NOT_FROM_THE_FILE, "normalize_observations")):
            logger.warning("'algorithm.%s' has no effect on '%s': %s.", key, behavior, reason)
