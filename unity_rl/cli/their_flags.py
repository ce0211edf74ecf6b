"""The flags of ``mlagents-learn``, so that a command needs only its first word changed."""

import argparse
import logging
from typing import Any

_SETTINGS = {  # flags with a value, and the setting of each
    "--base-port": "base_port",
    "--num-areas": "num_areas",
    "--max-lifetime-restarts": "max_lifetime_restarts",
    "--restarts-rate-limit-n": "max_restarts",
    "--restarts-rate-limit-period-s": "restart_period",
    "--width": "engine.width",
    "--height": "engine.height",
    "--quality-level": "engine.quality_level",
    "--time-scale": "engine.time_scale",
    "--target-frame-rate": "engine.target_frame_rate",
    "--capture-frame-rate": "engine.capture_frame_rate",
    "--torch-device": "device",
}
_SWITCHES = {"--no-graphics-monitor": "engine.monitor", "--deterministic": "deterministic"}
_OBSOLETE = {
    "--load": "It is taken as --resume.",
    "--train": "Training is the default.",
    "--torch": "It is always torch.",
    "--tensorflow": "It is always torch.",
}
_SHARED = [
    *("--env", "--env-args", "--num-envs", "--seed", "--timeout-wait", "--no-graphics", "--debug"),
    *("--run-id", "--results-dir", "--resume", "--force", "--inference", "--initialize-from"),
]
_ALL = [*_SETTINGS, *_SWITCHES, *_OBSOLETE, *_SHARED]
_UNLIMITED_AT_MINUS_ONE = ("max_lifetime_restarts", "max_restarts")

logger = logging.getLogger(__name__)


def add_their_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("further flags of mlagents-learn").add_argument
    add("--inference", action="store_true", help="play without learning, until Ctrl+C")
    for flag, key in _SETTINGS.items():
        add(flag, dest=flag, metavar="DEVICE" if key == "device" else "N", help=f"sets {key}")
    for flag, key in _SWITCHES.items():
        add(flag, dest=flag, action="store_true", help=f"sets {key}")
    for flag in _OBSOLETE:
        add(flag, dest=flag, action="store_true", help=argparse.SUPPRESS)


def spelled_out(argument: str) -> str:
    """That tool takes any unambiguous start of a flag. Our own flags must be written in full."""
    start, equals, value = argument.partition("=")
    matches = [flag for flag in _ALL if flag.startswith(start)]
    return matches[0] + equals + value if len(start) > 2 and len(matches) == 1 else argument


def their_overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    given = vars(arguments)
    for flag in filter(given.get, _OBSOLETE):
        logger.warning("%s is obsolete. %s", flag, _OBSOLETE[flag])
    overrides = {key: True for flag, key in _SWITCHES.items() if given[flag]}
    return overrides | {
        key: None if given[flag] == "-1" and key in _UNLIMITED_AT_MINUS_ONE else given[flag]
        for flag, key in _SETTINGS.items()
        if given[flag] is not None
    }
