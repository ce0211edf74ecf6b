"""Checking what a user's code hands to a pool, before a player could crash on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unity_rl.errors import InputError
from unity_rl.settings.parameters import Sampler, samplers_at
from unity_rl.settings.visits import env_settings
from unity_rl.steps import Actions, Spec


def to_actions(given: Any, count: int, spec: Spec, behavior: str) -> Actions:
    """``given`` is an array, or if hybrid a mapping of ``continuous`` and ``discrete``."""
    sizes = {"continuous": spec.continuous_actions, "discrete": len(spec.discrete_branches)}
    kinds = [kind for kind, size in sizes.items() if size]
    if not isinstance(given, Mapping):
        given = dict.fromkeys(kinds[:1], given)
    actions = Actions.zeros(count, spec)
    for kind in kinds:
        shape = count, sizes[kind]
        try:
            values = np.asarray(given[kind], np.float64)
            if values.ndim > 1 and len(values) != count:
                raise ValueError
            values = values.reshape(shape)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"'{behavior}' has {spec}, and {count} agents are deciding. Give it {kind} actions "
                f"of the shape {list(shape)}."
            ) from error
        if not np.isfinite(values).all():
            raise InputError(f"An action for '{behavior}' is not a finite number.")
        if kind == "discrete" and (
            (values % 1).any() or (values < 0).any() or (values >= spec.discrete_branches).any()
        ):
            raise InputError(
                f"'{behavior}' has the discrete branches {list(spec.discrete_branches)}. Each "
                "action must be a whole number from 0 to below its branch's size."
            )
        getattr(actions, kind)[:] = values
    return actions


def to_samplers(parameters: Mapping[str, Any]) -> dict[str, Sampler]:
    checked = env_settings({"environment_parameters": dict(parameters)}, {})
    if any(each.curriculum for each in checked.environment_parameters.values()):
        raise InputError("set_parameters takes numbers and samplers. Only train follows lessons.")
    return samplers_at(checked.environment_parameters, {})
