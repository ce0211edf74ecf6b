"""Train Unity ML-Agents builds. The public API is ``__all__``, here and in ``adapters``.

Import this before ``mlagents_envs``: doing so makes that package work on a current protobuf.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from unity_rl._version import __version__ as __version__
from unity_rl.errors import InputError, RunError, UnityRLError
from unity_rl.unity import schemas

if TYPE_CHECKING:
    from unity_rl.api import (
        check,
        evaluate,
        export,
        inspect,
        load,
        plot,
        pull,
        push,
        register_algorithm,
        report,
        runs,
        tournament,
        train,
        tune,
    )
    from unity_rl.integrations.loggers import MLflowCallback, WandbCallback
    from unity_rl.runner.trainer import Callback

__all__ = [
    "Callback",
    "InputError",
    "MLflowCallback",
    "RunError",
    "UnityRLError",
    "WandbCallback",
    "check",
    "evaluate",
    "export",
    "inspect",
    "load",
    "plot",
    "pull",
    "push",
    "register_algorithm",
    "report",
    "runs",
    "tournament",
    "train",
    "tune",
]
_MODULES = {
    "Callback": "runner.trainer",
    "MLflowCallback": "integrations.loggers",
    "WandbCallback": "integrations.loggers",
}

schemas.install()
# Or onnxruntime stores a device id and reports to Microsoft. It reads this as it is imported, which
# the user's program may do before we would.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def __getattr__(name: str) -> Any:
    """Load each on first use, so that stand-in players and ``--help`` start quickly."""
    if name in __all__:
        return getattr(importlib.import_module(f"unity_rl.{_MODULES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'unity_rl' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
