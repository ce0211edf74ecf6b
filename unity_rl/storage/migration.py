"""Bringing a checkpoint of an earlier release to the present format.

Each step spells out the numbers of its own time, so that later defaults cannot change it.
"""

import re
from typing import Any

import torch
from torch import Tensor

_EXTRA = "_extra_state"


def migrate_checkpoint(contents: dict[str, Any], version: int) -> dict[str, Any]:
    """In place. Its settings are left to ``settings.migration``."""
    if version < 5:
        contents["settings_version"] = 1
        _migrate_observations(contents)
        _migrate_images(contents)
        _migrate_rewards(contents)
        if "numbers" in (rollout := contents["experience"] or {}):
            rollout["exchange_ends"] = [len(rollout["numbers"])]
    return contents


def _migrate_observations(contents: dict[str, Any]) -> None:
    """Format 4 clipped at 5 deviations, or not at all, and its weights go on doing so."""
    is_enabled = contents["settings"]["normalize_observations"]
    clip = torch.tensor(5.0 if is_enabled else torch.finfo(torch.float32).max)
    policy = contents["algorithm"]["policy"]
    sizes = [len(policy[f"{name}mean"]) for name in _normalizers_in(policy)]
    # A snapshot is a row of numbers. It ends with each normaliser's means and scales.
    for snapshot in contents["self_play"].get("snapshots", ()):
        lengths = [len(snapshot["weights"]) - 2 * sum(sizes), *(2 * size for size in sizes)]
        weights, *normalizers = snapshot["weights"].split(lengths)
        with_clips = [part for each in normalizers for part in (each, clip[None])]
        snapshot["weights"] = torch.cat([weights, *with_clips])
    _migrate_normalizers(contents["algorithm"], clip)


def _migrate_normalizers(state: dict[Any, Any], clip: Tensor) -> None:
    """Critics, targets and reward signals each hold a copy of the policy's."""
    for part in state.values():
        if isinstance(part, dict):
            _migrate_normalizers(part, clip)
    for name in _normalizers_in(state):
        old = state[name + _EXTRA]
        count, means, squares = old["count"], old["mean"], old["squared_distances"]
        is_constant = (squares == 0) & (count > 0)  # it only ever read as 0, whatever its scale
        reach = 5 * (squares / max(count, 1)).sqrt()
        counts = torch.full_like(means, count).masked_fill(is_constant, min(count, 25))
        state[f"{name}scale"] = state[f"{name}scale"].masked_fill(is_constant, 0)
        state[f"{name}clip"] = clip
        state[name + _EXTRA] = {
            "range": _range(means - reach, means + reach, is_known=count > 0),
            "moments": torch.stack([counts, means, squares]),
            "first_batches": [],
        }


def _normalizers_in(state: dict[Any, Any]) -> list[str]:
    names = (key for key in state if isinstance(key, str) and "normalizer" in key)
    return [name.removesuffix(_EXTRA) for name in names if name.endswith(_EXTRA)]


def _migrate_images(contents: dict[str, Any]) -> None:
    """Format 4 had no backgrounds, and a goal did not scale an image's features. Its weights get
    backgrounds that are not used and gains that are always 1, and keep their layer norm."""
    shapes = [each["shape"] for each in contents["spec"]["sensors"] if len(each["shape"]) == 3]
    policy = contents["algorithm"]["policy"]
    added = _image_parts(policy, shapes)
    # In a snapshot, gains follow the encoder's other weights, and backgrounds its first normaliser.
    earlier = (key for key in policy if key.startswith(("log_deviations", "encoder.")))
    first = sum(policy[key].numel() for key in earlier if "normalizer" not in key)
    last = sum(2 * len(policy[f"{name}mean"]) + 1 for name in _normalizers_in(policy)[1:])
    gains = [each.flatten() for key, each in added.items() if ".gains." in key]
    ends = "is_normalized", "image", "is_used"
    images = [each.flatten() for key, each in added.items() if key.endswith(ends)]
    for snapshot in contents["self_play"].get("snapshots", ()):
        start, middle, end = snapshot["weights"].tensor_split(
            [first, len(snapshot["weights"]) - last]
        )
        snapshot["weights"] = torch.cat([start, *gains, middle, *images, end])
    _add_image_parts(contents["algorithm"], shapes)


def _add_image_parts(state: dict[Any, Any], shapes: list[list[int]]) -> None:
    for part in state.values():
        if isinstance(part, dict):
            _add_image_parts(part, shapes)
    state.update(_image_parts(state, shapes))


def _image_parts(state: dict[Any, Any], shapes: list[list[int]]) -> dict[str, Tensor]:
    parts = {}
    for key, weight in state.items():
        found = re.fullmatch(r"(.*)image_encoders\.(\d+)\.layers\.\d+\.weight", str(key))
        if not found or weight.dim() != 2:  # each image has one dense layer
            continue
        encoder, index = found[1], int(found[2])
        parts[f"{encoder}image_encoders.{index}.is_normalized"] = torch.ones(())
        background = f"{encoder}image_encoders.{index}.background."
        parts[f"{background}image"] = torch.zeros(shapes[index])
        parts[f"{background}counts"] = torch.full(shapes[index], 200, dtype=torch.uint8)
        parts[f"{background}is_used"] = torch.zeros(())
        if (code := state.get(f"{encoder}hyper.code.weight")) is not None:
            parts[f"{encoder}gains.{index}.weight"] = torch.zeros(len(weight), code.shape[1])
    return parts


def _migrate_rewards(contents: dict[str, Any]) -> None:
    """Format 4 stored and counted rewards after ``reward_clip`` and ``reward_scale``, and counted
    reward signals with them."""
    settings, algorithm = contents["settings"], contents["algorithm"]
    factor, clip = settings["reward_scale"], settings["reward_clip"]
    signals = filter(None, map(settings.get, ("curiosity", "rnd", "gail")))
    count, squares = (algorithm["reward_scaler"][key] for key in ("count", "sum_of_squares"))
    squares -= count * sum(signal["strength"] ** 2 for signal in signals)
    squares = max(squares, 0.0) / factor**2 if factor else 0.0
    size = torch.tensor([5 * (squares / max(count, 1)) ** 0.5], dtype=torch.float64)
    algorithm["reward_scaler"] = {
        "count": count if factor else 0,
        "sum_of_squares": squares,
        "range": _range(-size, size, is_known=squares > 0),
        "goal": [0.0, 0],
        "enabled": settings["normalize_rewards"],
        "factor": factor,
        "clip": clip,
    }
    algorithm["reward_history"] = {"periods": [], "period": {}}

    experience = contents["experience"] or {}
    if "rows" in experience and (clip or factor != 1):  # replay's files are never rewritten
        experience["shaped_rows"] = {"stop": experience["rows"][1], "factor": factor, "clip": clip}
    elif "rewards" in experience and factor:
        own_rewards = experience["membership"][3:]
        for rewards in (experience["rewards"], experience["branch_rewards"], *own_rewards):
            rewards.div_(factor)


def _range(low: Tensor, high: Tensor, is_known: bool) -> dict[str, Any]:
    return {
        "batches": 5 * is_known,
        "lows": low.repeat(3 * is_known, 1),
        "highs": high.repeat(3 * is_known, 1),
        "huge_batches": torch.zeros_like(low),
    }
