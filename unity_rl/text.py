"""Reading and showing text that came from a player or a file."""

import codecs
import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Drop the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub("", text)


def decode(content: bytes) -> str:
    """A text file, in whichever encoding an editor or a spreadsheet saved it."""
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")  # what older Windows programs save
    return text.rstrip("\x1a")
