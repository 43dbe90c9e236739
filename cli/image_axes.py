"""Gives a plain image the batch and channel axes that a convolution needs, and takes them off its result."""

import math
from dataclasses import dataclass

import numpy as np

from convserve.cli.images import Image
from convserve.core.dtypes import Array, Shape


@dataclass(frozen=True)
class ImageAxes:
    spatial: Shape
    channels: int | None
    # The sizes of the other axes, which together are the batch.
    batch_shape: Shape
    channels_last: bool = False

    @staticmethod
    def of(image: Image, rank: int, channels_last: bool) -> "ImageAxes | None":
        """For an image file with `rank` axes beside its colours, which are the channels. None for any other."""
        colours = image.metadata.get("colours")
        spatial = tuple(axis for axis in range(image.array.ndim) if axis != colours)
        return ImageAxes(spatial, colours, (), channels_last) if image.metadata and len(spatial) == rank else None

    def tensor(self, array: Array) -> Array:
        moved = array.transpose(self._order)
        channels = 1 if self.channels is None else array.shape[self.channels]
        tensor = moved.reshape(math.prod(self.batch_shape), channels, *moved.shape[array.ndim - len(self.spatial) :])
        return np.moveaxis(tensor, 1, -1) if self.channels_last else tensor

    def image(self, tensor: Array) -> Array | None:
        """None if the tensor is no such image, as a classifier's result is not."""
        if tensor.ndim != len(self.spatial) + 2 or len(tensor) != math.prod(self.batch_shape):
            return None
        tensor = np.moveaxis(tensor, -1, 1) if self.channels_last else tensor
        if tensor.shape[1] not in ((1,) if self.channels is None else (2, 3, 4)):
            return None
        sizes = tensor.shape[2 if self.channels is None else 1 :]
        return tensor.reshape((*self.batch_shape, *sizes)).transpose(np.argsort(self._order))

    @property
    def _order(self) -> Shape:
        named = self.spatial if self.channels is None else (self.channels, *self.spatial)
        return (*(axis for axis in range(len(named) + len(self.batch_shape)) if axis not in named), *named)
