"""What one pool has found out about a game, for the other pools of its run."""

import logging
import weakref
from dataclasses import dataclass, field

from unity_rl.bridge.channels import Switchboard

logger = logging.getLogger(__name__)


@dataclass
class Findings:
    needs_graphics: bool = False
    _logged: set[str] = field(default_factory=set)

    def log_once(self, level: int, message: str, topic: str = "") -> None:
        """Messages on one ``topic`` count as the same."""
        if (topic or message) not in self._logged:
            self._logged.add(topic or message)
            logger.log(level, "%s", message, extra={"topic": topic or message})


_by_run: weakref.WeakKeyDictionary[Switchboard, Findings] = weakref.WeakKeyDictionary()


def shared_findings(channels: Switchboard) -> Findings:
    """The pools of one run or adapter are those that share its side channels."""
    return _by_run.setdefault(channels, Findings())
