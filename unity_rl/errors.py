"""Expected failures. Each message names its cause and what to do about it."""

from errno import ENOMEM


class UnityRLError(Exception):
    """The base of every expected failure."""


class InputError(UnityRLError):
    """A setting, file or scene that cannot be used. The command exits with status 2."""


class RunError(UnityRLError):
    """A failure while running. The command exits with status 1."""


class PlayerError(RunError):
    """A player crashed, froze or left. A new launch of it may do better."""


class PlayerQuitError(PlayerError):
    """A player said goodbye, as it does when its window is closed."""


class DamagedError(InputError):
    """A stored file that cannot be used. An earlier one may serve."""


class DivergedError(RunError):
    """A behaviour's networks are past saving."""

    def __init__(self, behavior: str, symptom: str) -> None:
        super().__init__(
            f"Learning of '{behavior}' has diverged: {symptom}. Earlier checkpoints are kept. "
            "Lower algorithm.learning_rate, and check the scene for huge rewards."
        )
        self.behavior = behavior
        self._symptom = symptom

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return type(self), (self.behavior, self._symptom)  # so that it can come from an actor


class StoppedError(UnityRLError):
    """The user ended the run on purpose, with a signal or the Editor's Stop button."""


class PausedError(StoppedError):
    """The Editor has left Play mode, and its pool is ready for it to come back."""


def is_out_of_memory(error: BaseException) -> bool:
    """Torch reports it as a ``RuntimeError``, in words that depend on the system and the device."""
    words = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"
    is_from_torch = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_from_torch or isinstance(error, MemoryError) or getattr(error, "errno", 0) == ENOMEM
