"""How often a player may be launched again."""

import time
from collections.abc import Sequence

from unity_rl.errors import PlayerError, UnityRLError
from unity_rl.settings.run import EnvSettings


def count_restart(settings: EnvSettings, earlier: Sequence[float], error: UnityRLError) -> str:
    """In words, or raise if no more are allowed. ``earlier`` holds the times of the others."""
    most, ever, seconds = (
        settings.max_restarts,
        settings.max_lifetime_restarts,
        settings.restart_period,
    )
    if 0 in (most, ever):
        raise error
    recent = sum(time.monotonic() - then < seconds for then in earlier)
    period = "within an hour" if seconds == 3600 else f"within {seconds:g} s"
    for limit, count, span, key in [
        (most, recent, period, "max_restarts"),
        (ever, len(earlier), "in all", "max_lifetime_restarts"),
    ]:
        if limit is not None and count >= limit:
            raise PlayerError(
                f"{error}\nIt has been restarted {count} times {span}, which is all that {key} "
                "allows. Fix the cause or raise that, then add --resume."
            ) from error
    return f"restart {len(earlier) + 1}" if most is None else f"{recent + 1} of {most} {period}"
