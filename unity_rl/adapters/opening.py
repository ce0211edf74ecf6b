"""Pools that live as long as an object does, and not as long as a ``with`` block."""

import contextlib
import logging
import secrets
import weakref
from collections.abc import Iterator
from typing import Any

from unity_rl.errors import InputError, RunError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import temporary_pool
from unity_rl.settings.run import EnvSettings
from unity_rl.settings.visits import env_settings

logger = logging.getLogger(__name__)


def adapter_settings(env: Any, overrides: Any, **named: Any) -> EnvSettings:
    given = {name: value for name, value in named.items() if value is not None}
    base = {"num_envs": 1, "seed": secrets.randbelow(1_000_000)}
    settings = env_settings(base, {**(overrides or {}), "env": env, **given})
    if any(each.curriculum for each in settings.environment_parameters.values()):
        logger.warning("A curriculum stays in its first lesson here. Call set_parameters.")
    return settings


def warn_of_time_limit(settings: EnvSettings) -> None:
    """For the adapters that pass on Unity's entries as they come."""
    if settings.max_episode_steps and settings.kind != "gym":
        logger.warning("'max_episode_steps' has no effect here: set the agent's Max Step in Unity.")


class Pools:
    """They are closed with this object, or when Python exits."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, self._stack.close)

    def open(self, settings: EnvSettings, **options: Any) -> EnvPool:
        return self._stack.enter_context(temporary_pool(settings, **options))

    def close(self) -> None:
        self._finalizer()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A failure closes them, and keeps the players' logs that its message names."""
        if not self._finalizer.alive:
            raise InputError("This environment is closed. Make a new one.")
        try:
            yield
        except RunError as error:
            self._stack.__exit__(type(error), error, error.__traceback__)
            self.close()
            raise
