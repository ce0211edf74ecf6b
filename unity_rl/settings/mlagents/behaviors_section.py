"""The ``behaviors`` section of a run's configuration, which ML-Agents' tools read."""

from collections.abc import Iterable
from typing import Any

from unity_rl.settings.mlagents.describing import _renamed
from unity_rl.settings.mlagents.names import OF_A_BEHAVIOR
from unity_rl.settings.run import RunSettings

_LEFT_OUT = ("_path", "save_replay_buffer")  # the paths are private, and only its SAC has that key
_KEYS = {key: ours for key, ours in OF_A_BEHAVIOR.items() if not key.endswith(_LEFT_OUT)}


def behaviors_section(settings: RunSettings, names: Iterable[str]) -> dict[str, Any]:
    """For any algorithm, with those of its settings that mlagents-learn has a key for."""
    behaviors = {
        name: settings.for_behavior(name).model_dump(mode="json") for name in sorted(names)
    }
    return {"behaviors": {name: _renamed(own, _KEYS) for name, own in behaviors.items()}}
