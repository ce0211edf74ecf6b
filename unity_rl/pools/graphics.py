"""Giving a build graphics once it turns out to have image sensors."""

import dataclasses
import logging
from collections.abc import Sequence

from unity_rl.bridge.display import VirtualDisplay, has_display
from unity_rl.bridge.guardian import Guardian
from unity_rl.bridge.process import Launch

logger = logging.getLogger(__name__)


def launch_with_graphics(
    launch: Launch, chosen: bool | None, sensors: Sequence[str], guardian: Guardian
) -> tuple[Launch | None, VirtualDisplay | None]:
    """How to launch again, or None to go on as is. The caller closes the display."""
    names = ", ".join(map(repr, sensors))
    if chosen is False:
        _warn(names, "--no-graphics (engine.graphics: false) is set. Remove it")
        return None, None
    relaunch, display = with_a_display(dataclasses.replace(launch, graphics=True), guardian)
    if display and display.name is None:
        _warn(names, "there is no display, and Xvfb is missing or did not start. Install xvfb")
        return None, display
    logger.info(
        "The scene has the image sensors %s, so it is launched again with graphics%s. "
        "If they are all grid sensors, --no-graphics is faster.",
        *(names, " under Xvfb" if display else ""),
    )
    return relaunch, display


def with_a_display(launch: Launch, guardian: Guardian) -> tuple[Launch, VirtualDisplay | None]:
    if has_display():
        return launch, None
    display = VirtualDisplay(guardian)
    return dataclasses.replace(launch, display=display.name), display


def _warn(names: str, reason: str) -> None:
    rule = "!" * 70
    logger.warning(
        "\n%s\nThe image sensors %s run WITHOUT GRAPHICS. Cameras then send blank frames, and "
        "nothing can be learned from them; grid sensors are fine.\nThe cause: %s, unless they "
        "are all grid sensors.\n%s",
        *(rule, names, reason, rule),
    )
