"""Opening an environment for a short while, outside any run folder."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from unity_rl.errors import RunError
from unity_rl.pools.base import EnvPool
from unity_rl.pools.opening import open_pool
from unity_rl.runs.stopping import deferred_signals
from unity_rl.settings.run import EnvSettings


@contextlib.contextmanager
def visit(
    settings: EnvSettings, needs_pictures: bool = True, draws: bool = False
) -> Iterator[tuple[EnvPool, Callable[[], None]]]:
    """Yield a pool, and the check for Ctrl+C. Players' logs are kept only if one fails."""
    logs = Path(tempfile.mkdtemp(prefix="unity-rl-"))
    keep_logs = False
    try:
        with deferred_signals() as check_stop:
            pool = open_pool(settings, logs, check_stop, needs_pictures=needs_pictures, draws=draws)
            with contextlib.closing(pool):
                yield pool, check_stop
                keep_logs = pool.restarts > 0
    except RunError:
        keep_logs = any(logs.iterdir())
        raise
    finally:
        if not keep_logs:
            shutil.rmtree(logs, ignore_errors=True)
