"""An image encoder that gives the places of things (Levine et al., 2016, arXiv:1504.00702).

A network that reads a flattened map must learn each place of an object anew. With a few objects,
their coordinates need far fewer rewards to learn from. Dozens of objects that look alike have no
one place, so for those a dense layer reads the map as well.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from unity_rl.models.layers import LARGEST_PIXEL, BoundedLeakyReLU
from unity_rl.models.normalizers import Background
from unity_rl.types import Sensor

SHARPNESS = 1.5  # of the softmax over a standardised map
_CELLS = 12  # of the map, each way. Larger images get larger patches, and so cost little more.
_HALF_WIDTH = 2.0  # of the coordinates, which then have about unit variance
_MAP_FEATURES = 64
_COLOUR_GAIN, _MIXING_GAIN = 4.0, 0.1


class KeypointEncoder(nn.Module):
    """Patches of the image less its background, a 3×3 convolution, and then each channel's expected
    place under a softmax over the map."""

    coordinates: Tensor  # [cells, 2]

    def __init__(self, sensor: Sensor, reads_map: bool) -> None:
        super().__init__()
        colours, height, width = sensor.shape
        side = max(1, min(round(math.sqrt(height * width) / _CELLS), height, width))
        rows, columns = math.ceil(height / side), math.ceil(width / side)
        padding = math.ceil((rows * side - height) / 2), math.ceil((columns * side - width) / 2)
        self.channels = 16 if colours < 8 else 32
        self.background = Background(sensor.shape)
        self.patches = nn.Conv2d(colours, self.channels, side, side, padding)
        self.mixing = nn.Conv2d(self.channels, self.channels, 3, padding=1)
        axes = (torch.linspace(-_HALF_WIDTH, _HALF_WIDTH, count) for count in (rows, columns))
        self.register_buffer("coordinates", torch.cartesian_prod(*axes), persistent=False)
        self.size, self.map_layers = 2 * self.channels, None
        if reads_map:
            dense = nn.Linear(self.channels * rows * columns, _MAP_FEATURES)
            self.map_layers = nn.Sequential(nn.ReLU(), nn.Flatten(), dense, BoundedLeakyReLU())
            self.size += _MAP_FEATURES
        self._start_as_colour_detectors()

    def forward(self, images: Tensor) -> Tensor:
        """[batch, channels, height, width], as bytes or floats, to [batch, size]"""
        patches, background = self.patches, self.background.image
        if images.is_floating_point():
            values = images.clamp(-LARGEST_PIXEL, LARGEST_PIXEL) - background
            weight: Tensor = patches.weight
        else:  # it is quicker to scale the weights than the pixels
            values, weight = images.float().sub_(255 * background), patches.weight / 255
        values = functional.conv2d(values, weight, patches.bias, patches.stride, patches.padding)
        values = values.contiguous(memory_format=torch.channels_last).relu()
        maps = self.mixing(values).flatten(2).contiguous()  # [batch, channels, cells]
        # Standardised, so that a faint object is located as sharply as a bright one.
        shares = (SHARPNESS * functional.layer_norm(maps, maps.shape[2:])).softmax(dim=2)
        places = (shares @ self.coordinates).flatten(1)
        if self.map_layers is None:
            return places
        return torch.cat([places, self.map_layers(maps)], dim=1)

    @torch.no_grad()
    def _start_as_colour_detectors(self) -> None:
        """Random filters mostly find the most striking object, and which one that is depends on how
        it falls within a patch. These locate each colour's object before anything is learned."""
        for layer in self.patches, self.mixing:
            assert layer.bias is not None
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            layer.bias.zero_()
        colours, side = self.patches.in_channels, self.patches.kernel_size[0]
        each = torch.eye(colours)
        # Brightness, each colour against the rest, and each against its neighbour.
        directions = torch.cat([torch.ones(1, colours), each - 1 / colours, each - each.roll(1, 0)])
        directions = functional.normalize(directions[: 1 if colours == 1 else None])
        filters = torch.stack([directions, -directions], dim=1).flatten(0, 1)[: self.channels]
        self.patches.weight[: len(filters)] = filters[:, :, None, None] * (_COLOUR_GAIN / side**2)
        self.mixing.weight.mul_(_MIXING_GAIN)[:, :, 1, 1] += torch.eye(self.channels)
