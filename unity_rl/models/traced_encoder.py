"""The encoder that is built from a trace, and takes the place of the user's module."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from unity_rl.errors import InputError
from unity_rl.models.encoders import Encoder
from unity_rl.models.layers import LARGEST_PIXEL
from unity_rl.models.normalizers import ObservationNormalizer
from unity_rl.models.trace import MOST_VALUES, OPERATORS, Trace
from unity_rl.settings.algorithms import LearningSettings
from unity_rl.tape import split_rows
from unity_rl.types import Spec


class TracedModule(nn.Module):
    """It computes what the user's module does. Its tensors are named by their lines, as v3."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.operations = tuple(trace)
        self.values_per_agent = sum(math.prod(each.shape) for each in trace if each.is_batched)
        learned = trace.sources(len(trace) - 1, with_gradient=True)
        for place, (name, _, numbers, shape, _) in enumerate(trace):
            if name == "weight" and place in learned:
                self.register_parameter(f"v{place}", nn.Parameter(torch.zeros(shape)))
            elif name in ("weight", "constant"):
                self.register_buffer(f"v{place}", torch.zeros(shape))
            elif name == "number":
                self.register_buffer(f"v{place}", torch.tensor(numbers[0]), persistent=False)

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        """A pass holds every result until its end, so a large batch is taken in parts."""
        rows = MOST_VALUES // self.values_per_agent
        if len(observations[0]) <= rows:
            return self.values(observations)[-1].contiguous()
        # Cloned, since a view would keep the whole of an earlier result.
        return torch.cat([self.values(x)[-1].clone() for x in split_rows(observations, rows)])

    def values(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """The result of each operation."""
        values: list[Tensor] = []
        for place, (name, inputs, numbers, _, _) in enumerate(self.operations):
            if inputs:
                values.append(OPERATORS[name].run(*[values[each] for each in inputs], *numbers))
            elif name == "sensor":
                values.append(observations[numbers[0]])
            else:
                values.append(getattr(self, f"v{place}"))
        return values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = {key: each.shape for key, each in state_dict.items() if key.startswith(prefix)}
        if stored != {key: each.shape for key, each in self.state_dict(prefix=prefix).items()}:
            raise InputError(
                "The checkpoint's weights do not fit the encoder that is stored with them. Put "
                "back the files that the run wrote, or train afresh."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


class TracedEncoder(Encoder):
    """No image or list has a built-in part here: all sensors go to the ``module``."""

    def __init__(self, spec: Spec, settings: LearningSettings) -> None:
        nn.Module.__init__(self)
        sensors = self._sensors = spec.sensors
        self.images, self.lists, self.goal_columns = [], [], []
        self.image_encoders = nn.ModuleList()
        self.entities = self.hyper = None
        self.vectors = [i for i, s in enumerate(sensors) if not s.is_image and s.role != "entities"]
        edges = list(itertools.accumulate((sensors[i].size for i in self.vectors), initial=0))
        self.columns = dict(zip(self.vectors, map(slice, edges, edges[1:]), strict=True))
        self.normalizer = ObservationNormalizer(edges[-1], settings.normalize_observations)
        self.module = TracedModule(Trace.parse(settings.encoder, spec))
        self.size = self.module.operations[-1].shape[1]

    def forward(self, observations: Sequence[Tensor]) -> Tensor:
        inputs = list(observations)
        if self.vectors:
            vectors = self.normalizer([observations[index] for index in self.vectors])
            for index, columns in self.columns.items():
                inputs[index] = vectors[:, columns].reshape(inputs[index].shape)
        for index, sensor in enumerate(self._sensors):
            if not inputs[index].is_floating_point():
                inputs[index] = inputs[index].float() / 255
            elif sensor.is_image:
                inputs[index] = inputs[index].clamp(-LARGEST_PIXEL, LARGEST_PIXEL)
        return self.module(inputs)

    def rows_at_once(self, batch_size: int) -> int:
        return min(batch_size, super().rows_at_once(batch_size))


def weights_in(policy: Mapping[str, Any]) -> dict[str, Tensor]:
    """The state dict of a ``TracedModule``, from that of its policy."""
    prefix = "encoder.module."
    return {key[len(prefix) :]: each for key, each in policy.items() if key.startswith(prefix)}
