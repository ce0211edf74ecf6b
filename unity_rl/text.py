"""Showing text that came from a player or a file."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drop the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub("", text)
