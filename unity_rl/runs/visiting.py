"""Opening an environment for a short while, outside any run folder."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import open_pool
from unity_rl.runs.stopping import deferred_signals
from unity_rl.settings.run import EnvSettings


@contextlib.contextmanager
def visit(settings: EnvSettings) -> Iterator[tuple[EnvPool, Callable[[], None]]]:
    """Yield a pool, and the check for Ctrl+C. A failure quotes the players' temporary logs."""
    with (
        deferred_signals() as check_stop,
        tempfile.TemporaryDirectory(prefix="unity-rl-", ignore_cleanup_errors=True) as logs,
        contextlib.closing(open_pool(settings, Path(logs), check_stop)) as pool,
    ):
        yield pool, check_stop
