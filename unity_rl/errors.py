"""Expected failures. Each message names its cause and what to do about it."""


class UnityRLError(Exception):
    """The base of every expected failure."""


class InputError(UnityRLError):
    """A setting, file or scene that cannot be used. The command exits with status 2."""


class RunError(UnityRLError):
    """A failure while running. The command exits with status 1."""


class StoppedError(UnityRLError):
    """The user ended the run on purpose, with a signal or the Editor's Stop button."""
