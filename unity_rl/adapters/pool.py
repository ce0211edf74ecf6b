"""``Pool``, which gives agents as Unity sends them, and what the other adapters share with it."""

import contextlib
import logging
import os
import secrets
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from unity_rl.errors import WITHOUT_RESUME, Caller, InputError, RunError
from unity_rl.pools.base import EnvPool, teams_of
from unity_rl.pools.opening import temporary_pool
from unity_rl.rollout.exploration import idle_actions
from unity_rl.settings.parameters import Sampler, samplers_at
from unity_rl.settings.resolving import env_settings, fixed_parameters
from unity_rl.settings.run import EnvSettings
from unity_rl.types import Actions, Spec, Statistic, Steps
from unity_rl.unity.side_channels import SideChannelRouter

logger = logging.getLogger(__name__)


class PoolAdapter:
    """What ``Pool`` and ``UnityEnvironment`` share. A ``with`` block closes it."""

    def __init__(self, caller: Caller) -> None:
        self._pools = OpenPools(caller)
        self._masks = MaskEnforcer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._pools.close()


class Pool(PoolAdapter):
    """Call ``recv`` and ``send`` in turn. The players simulate from one until the other."""

    def __init__(
        self,
        env: str | os.PathLike[str],
        *,
        num_envs: int | None = None,
        env_args: Sequence[str] | None = None,
        seed: int | None = None,
        timeout_wait: float | None = None,
        overrides: Mapping[str, Any] | None = None,
        side_channels: Sequence[Any] = (),
    ) -> None:
        super().__init__(Caller([env, env_args, overrides], WITHOUT_RESUME))
        named = {"num_envs": num_envs, "env_args": env_args, "timeout_wait": timeout_wait}
        with self._pools.in_use():
            self._settings = settings = adapter_settings(env, overrides, seed=seed, **named)
            warn_of_time_limit(settings)
            self._pool = self._pools.open(settings, channels=SideChannelRouter(side_channels))
        self._asked: dict[str, np.ndarray] | None = None  # the masks of the deciding agents
        self.reset()

    @property
    def specs(self) -> Mapping[str, Spec]:
        """Those of the behaviours that ``recv`` has returned so far."""
        return self._pool.specs

    def reset(self) -> None:
        """Start every episode afresh. Those that were open get no ending."""
        with self._pools.in_use():
            self._pool.reset()
        self._asked = None

    def recv(self) -> dict[str, Steps]:
        if self._asked is not None:
            raise InputError("Answer each recv with a send, even if no agent was deciding.")
        with self._pools.in_use():
            batches = self._pool.recv()
        self._asked = {name: steps.forbidden[~steps.ended] for name, steps in batches.items()}
        return batches

    def send(self, actions: Mapping[str, Any]) -> None:
        """By behaviour, one action for each entry that was not an ending, in order."""
        if self._asked is None:
            raise InputError("There is nothing to answer. Call recv before each send.")
        deciding = {name for name, masks in self._asked.items() if len(masks)}
        if not (isinstance(actions, Mapping) and deciding <= actions.keys() <= self.specs.keys()):
            raise InputError(
                f"Give send a dictionary of actions, with the keys {sorted(deciding)}."
            )
        checked = {}
        for name in deciding:
            forbidden, spec = self._asked[name], self.specs[name]
            checked[name] = to_actions(actions[name], len(forbidden), spec, name)
            self._masks.enforce(checked[name], forbidden, spec, name)
        with self._pools.in_use():
            self._pool.send(checked)
        self._asked = None

    def teams(self, behavior: str, keys: np.ndarray) -> np.ndarray:
        """The Team Id of each of these agents."""
        return teams_of(self._pool, behavior, keys)

    def set_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Environment parameters, each a number or a sampler as in a config."""
        send_parameters([self._pool], self._settings, to_samplers(parameters))

    def take_statistics(self) -> list[Statistic]:
        return self._pool.take_statistics()

    def take_lost_workers(self) -> list[int]:
        """Those that were launched again since the last call. Their open episodes get no ending."""
        return self._pool.take_lost_workers()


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
    return samplers_at(fixed_parameters(parameters), {})


def send_parameters(
    pools: Sequence[EnvPool], settings: EnvSettings, samplers: Mapping[str, Sampler]
) -> None:
    need_reset = [pool.set_parameters(samplers) for pool in pools]
    if any(need_reset):
        logger.warning("This build takes new parameters only when you call reset.")
    elif settings.kind == "gym":
        logger.warning("set_parameters has no effect on a Gymnasium environment.")


class MaskEnforcer:
    """It does not raise, since a library that knows no masks has to be able to train."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def enforce(self, actions: Actions, forbidden: np.ndarray, spec: Spec, behavior: str) -> None:
        """Replace each masked choice, in place, by the first of its branch that is allowed."""
        if not forbidden.any():
            return
        is_masked = np.take_along_axis(forbidden, actions.discrete + spec.branch_starts, axis=1)
        if not is_masked.any():
            return
        allowed = idle_actions(spec, forbidden).discrete
        actions.discrete[is_masked] = allowed[is_masked]
        if behavior not in self._warned:
            self._warned.add(behavior)
            logger.warning(
                "An agent of '%s' was given an action that its mask forbids. Each such action is "
                "replaced by the first allowed one of its branch, which a model that you export "
                "will not do by itself. Use an algorithm that reads masks, such as MaskablePPO or "
                "unity-rl's own.",
                behavior,
            )


def adapter_settings(env: Any, overrides: Any, **named: Any) -> EnvSettings:
    given = {name: value for name, value in named.items() if value is not None}
    base = {"num_envs": 1, "seed": secrets.randbelow(1_000_000)}
    settings = env_settings(base, {**(overrides or {}), "env": env, **given})
    if any(each.curriculum for each in settings.environment_parameters.values()):
        logger.warning(
            "An adapter does not follow a curriculum, so each parameter keeps its first lesson's "
            "value. Call set_parameters to change it."
        )
    return settings


def warn_of_time_limit(settings: EnvSettings) -> None:
    """For the adapters that pass on Unity's entries as they come."""
    if settings.max_episode_steps and settings.kind != "gym":
        logger.warning("'max_episode_steps' has no effect here: set the agent's Max Step in Unity.")


class OpenPools:
    """An adapter's pools. They are closed with this object, or when Python exits."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._stack.close)

    def open(self, settings: EnvSettings, **options: Any) -> EnvPool:
        return self._stack.enter_context(temporary_pool(settings, **options))

    def close(self) -> None:
        self._finalizer()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Messages name the adapter's arguments. A failure closes the pools, and keeps logs."""
        if not self._finalizer.alive:
            raise InputError("This environment is closed. Make a new one.")
        try:
            with self._caller:
                yield
        except RunError as error:
            self._stack.__exit__(type(error), error, error.__traceback__)
            self.close()
            raise
