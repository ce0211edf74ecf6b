"""Opening an environment for a short while, outside any run folder."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import temporary_pool
from unity_rl.runs.stopping import deferred_signals
from unity_rl.settings.run import EnvSettings


@contextlib.contextmanager
def visit(settings: EnvSettings, **options: Any) -> Iterator[tuple[EnvPool, Callable[[], None]]]:
    """Yield a pool, and the check for Ctrl+C. The options are those of ``open_pool``."""
    with (
        deferred_signals() as check_stop,
        temporary_pool(settings, check_stop=check_stop, **options) as pool,
    ):
        yield pool, check_stop
