"""A Unity build behind the interfaces of other libraries. ``__all__`` is public."""

import importlib
from typing import TYPE_CHECKING, Any

from unity_rl.errors import install_command

if TYPE_CHECKING:  # "as" tells type checkers that these are public
    from unity_rl.adapters.baselines import UnityVecEnv as UnityVecEnv
    from unity_rl.adapters.brains import UnityEnvironment as UnityEnvironment
    from unity_rl.adapters.gym import UnityEnv as UnityEnv
    from unity_rl.adapters.gym import UnityVectorEnv as UnityVectorEnv
    from unity_rl.adapters.pool import Pool as Pool
    from unity_rl.adapters.zoo import UnityParallelEnv as UnityParallelEnv

_MODULES = {
    "Pool": "pool",
    "UnityEnv": "gym",
    "UnityEnvironment": "brains",
    "UnityParallelEnv": "zoo",
    "UnityVecEnv": "baselines",
    "UnityVectorEnv": "gym",
}
__all__ = list(_MODULES)
_EXTRAS = {"zoo": "pettingzoo", "baselines": "stable-baselines3"}


def __getattr__(name: str) -> Any:
    """Each is loaded on first use, since two of them need a library that may be missing."""
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if extra := _EXTRAS.get(_MODULES[name]):
            advice = install_command(extra)
            raise ImportError(f"{name} needs another library. Run: {advice}") from error
        raise
