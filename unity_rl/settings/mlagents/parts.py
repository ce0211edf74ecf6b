"""The reward signals, cloning and memory of an ``mlagents-learn`` behaviour, as our settings."""

from typing import Any

from unity_rl.settings.mlagents import schema
from unity_rl.settings.mlagents.reading import Reader
from unity_rl.settings.yaml_text import KeyPath

# Of a signal's own network_settings. Its sensors are read as the policy reads them.
_FOLLOWED = {"hidden_units", "num_layers"}


def translate_parts(reader: Reader, behavior: schema.Behavior, place: KeyPath) -> dict[str, Any]:
    """Every part is given, if only as None, so that none is inherited from another behaviour."""
    signals, memory = behavior.reward_signals, behavior.network_settings.memory
    learned = signals.learned
    # A file that lists only other signals has no reward from the scene.
    is_paid = not learned or "extrinsic" in signals.model_fields_set
    gamma = signals.extrinsic.gamma if is_paid else next(iter(learned.values())).gamma
    return {
        "gamma": gamma,
        "reward_scale": signals.extrinsic.strength * is_paid,
        "memory": memory
        and {"size": memory.memory_size, "sequence_length": memory.sequence_length},
        "cloning": behavior.behavioral_cloning
        and _cloning(behavior.behavioral_cloning, behavior.trainer_type),
        **dict.fromkeys(("curiosity", "rnd", "gail")),
        **{
            name: _signal(reader, each, gamma, (*place, "reward_signals", name))
            for name, each in learned.items()
        },
    }


def _signal(
    reader: Reader, given: schema.Curiosity, gamma: float, place: KeyPath
) -> dict[str, Any]:
    network = given.network_settings
    if "gamma" in given.model_fields_set and given.gamma != gamma:
        reader.warn(
            (*place, "gamma"), f"'gamma' has no effect: all rewards share one discount, {gamma}."
        )
    for key, value in network:
        if key not in _FOLLOWED and value != getattr(schema.Network(), key):
            reader.warn(
                (*place, "network_settings", key),
                f"'{key}' has no effect: a reward signal reads sensors as the policy does.",
            )
    units = network.hidden_units
    if given.encoding_size and "network_settings" in given.model_fields_set:
        reader.warn((*place, "encoding_size"), "'encoding_size' gives way to network_settings.")
    elif given.encoding_size:
        units = given.encoding_size
    signal: dict[str, Any] = {
        "strength": given.strength,
        "hidden_sizes": [units] * max(network.num_layers, 1),
        "learning_rate": given.learning_rate,
    }
    if isinstance(given, schema.Gail):
        signal |= {"path": given.demo_path} | given.model_dump(include={"use_actions", "use_vail"})
    return signal


def _cloning(given: schema.Cloning, kind: str) -> dict[str, Any]:
    return {
        "path": given.demo_path,
        "strength": given.strength,
        "steps": given.steps or None,
        "initial_updates": 0,
        "batch_size": given.batch_size or None,
        "epochs": given.num_epoch or (None if kind == "sac" else 3),
        "samples_per_epoch": given.samples_per_update or None,
    }
