"""Rows as model inputs, by public constants only.

A record's encoding depends on that record alone, so adding or removing one leaves the rest as
they were. Every sensitivity in the package relies on that.

A number maps to [-1, 1] and is followed by a missing flag. A category is one-hot less its mean,
and all zero when missing. Each so has norm at most 1, and the whole is scaled to norm at most
`INPUT_NORM`, which lets one learning rate and one clip suit any table.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import Array
from fedassay.errors import InputError
from fedassay.nodes.cells import MISSING, read_levels, read_numbers
from fedassay.nodes.tables import Rows
from fedassay.sections import IMAGE_NORM, INPUT_NORM, Feature
from fedassay.study import Study


@dataclass
class Encoder:
    """Encodes a file's chunks, and counts each feature's missing and clamped cells."""

    study: Study
    decimal: Callable[[], str]
    missing: Counter[str] = field(default_factory=Counter)
    clamped: Counter[str] = field(default_factory=Counter)

    def encode(self, rows: Rows) -> NDArray[np.float32]:
        features = self.study.features
        if self.study.image:
            ((name, feature),) = features.items()
            return self._image(rows, name, feature).astype(np.float32)
        blocks = [
            (self._number if feature.range else self._category)(rows, name, feature)
            for name, feature in features.items()
        ]
        return np.asarray(np.hstack(blocks) * (INPUT_NORM / math.sqrt(len(features))), np.float32)

    def _number(self, rows: Rows, name: str, feature: Feature) -> Array:
        numbers = read_numbers(rows, name, feature.missing, self.decimal)
        absent = np.isnan(numbers)
        self.missing[name] += int(absent.sum())
        return np.column_stack(
            [np.where(absent, 0, self._in_range(numbers, name, feature)), absent]
        )

    def _category(self, rows: Rows, name: str, feature: Feature) -> Array:
        meanings = {level: index for index, level in enumerate(feature.levels or ())}
        levels = read_levels(rows, name, meanings, feature.missing, "level")
        self.missing[name] += int((levels == MISSING).sum())
        mean = 1 / feature.width if feature.width > 1 else 0
        return np.asarray(
            ((levels[:, None] == np.arange(feature.width)) - mean) * (levels != MISSING)[:, None]
        )

    def _image(self, rows: Rows, name: str, feature: Feature) -> Array:
        """Channels first, each pixel less most of the mean of its own image and channel.

        Pixels share their brightness, and SGD would otherwise have to take small steps for its
        sake. What is left of the mean still tells the model how bright the image was.
        """
        pixels = rows.images[name].transpose(0, 3, 1, 2).astype(np.float64)
        if (broken := ~np.isfinite(pixels).all(axis=(1, 2, 3))).any():
            place = rows.place(int(broken.argmax()))
            raise InputError(
                f"{rows.path}, {place}, array {name!r}: a pixel is not a finite number."
            )
        pixels = self._in_range(pixels, name, feature)
        if self.study.model.factory:  # Such a model expects [0, 1], and normalises for itself.
            return np.asarray(pixels.reshape(len(pixels), -1) / 2 + 0.5)
        pixels -= 0.75 * pixels.mean(axis=(2, 3), keepdims=True)
        return pixels.reshape(len(pixels), -1) * (IMAGE_NORM / math.sqrt(feature.width))

    def _in_range(self, numbers: Array, name: str, feature: Feature) -> Array:
        low, high = feature.range or ()
        self.clamped[name] += int(((numbers < low) | (numbers > high)).sum())
        return np.asarray((numbers.clip(low, high) - low) / (high - low) * 2 - 1)
