"""A behaviour's sensors and actions in Gymnasium's terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from unity_rl.steps import Spec


class Spaces:
    """Sensors other than images are joined into one vector. Several parts make a ``Dict``."""

    def __init__(self, spec: Spec, uint8_images: bool) -> None:
        self._spec = spec
        self._uint8_images = uint8_images
        sensors = spec.sensors
        self._vectors = [index for index, each in enumerate(sensors) if not each.is_image]
        images = [index for index, each in enumerate(sensors) if each.is_image]
        self._images = {f"image_{number}": index for number, index in enumerate(images)}

        parts: dict[str, spaces.Space[Any]] = {}
        for name, index in self._images.items():
            shape, is_camera = sensors[index].shape, sensors[index].dtype == "uint8"
            if is_camera and uint8_images:
                parts[name] = spaces.Box(0, 255, shape, np.uint8)
            else:  # an uncompressed grid can hold any values
                low, high = (0.0, 1.0) if is_camera else (-np.inf, np.inf)
                parts[name] = spaces.Box(low, high, shape)
        self._vector_size = sum(sensors[index].size for index in self._vectors)
        if self._vector_size or not parts:
            parts["vector"] = spaces.Box(-np.inf, np.inf, (self._vector_size,))
        self._parts = list(parts)
        self.observation = _one_or_all(parts, spaces.Dict)

        kinds: dict[str, spaces.Space[Any]] = {}
        if spec.continuous_actions:
            kinds["continuous"] = spaces.Box(-1, 1, (spec.continuous_actions,))
        if len(branches := spec.discrete_branches) == 1:
            kinds["discrete"] = spaces.Discrete(branches[0])
        elif branches:
            kinds["discrete"] = spaces.MultiDiscrete(list(branches))
        self.action = _one_or_all(kinds, spaces.Dict)

    def observe(self, agents: Sequence[Sequence[np.ndarray]]) -> Any:
        """From each agent's sensors, to a batch."""
        sensors = [np.stack(values) for values in zip(*agents, strict=True)]
        parts = {name: sensors[index] for name, index in self._images.items()}
        for name, images in parts.items():
            if images.dtype == np.uint8 and not self._uint8_images:
                parts[name] = images.astype(np.float32) / 255
        if "vector" in self._parts:
            flat = [
                sensors[i].reshape(len(agents), self._spec.sensors[i].size) for i in self._vectors
            ]
            parts["vector"] = np.hstack([np.empty((len(agents), 0), np.float32), *flat])
        return _one_or_all(parts, dict)

    def observe_one(self, sensors: Sequence[np.ndarray]) -> Any:
        batch = self.observe([sensors])
        return (
            {key: each[0] for key, each in batch.items()} if isinstance(batch, dict) else batch[0]
        )

    def mask_info(self, forbidden: np.ndarray) -> dict[str, Any]:
        """One agent's mask, in the form that ``action_space.sample`` takes. 1 allows."""
        if not self._spec.discrete_branches:
            return {}
        branches = np.split((~forbidden).astype(np.int8), self._spec.branch_starts[1:])
        mask = branches[0] if len(branches) == 1 else tuple(branches)
        is_hybrid = self._spec.continuous_actions
        return {"action_mask": {"continuous": None, "discrete": mask} if is_hybrid else mask}


def _one_or_all(parts: dict[str, Any], gather: Any) -> Any:
    return next(iter(parts.values())) if len(parts) == 1 else gather(parts)
