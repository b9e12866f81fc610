"""Rows as model inputs, by public constants only.

A record's encoding depends on that record alone, so adding or removing one leaves the rest as
they were. Every sensitivity in the package relies on that.

A number maps to [-1, 1] and is followed by a missing flag. A category is one-hot less its mean,
and all zero when missing. Each so has norm at most 1, and the whole is scaled to norm at most
`INPUT_NORM`, which lets one learning rate and one clip suit any table.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedassay.arrays import Array
from fedassay.data.cells import MISSING, decimal_mark, read_levels, read_numbers
from fedassay.data.images import read_images
from fedassay.data.tables import Table
from fedassay.sections import IMAGE_NORM, INPUT_NORM, TARGET_REACH, Feature, Label
from fedassay.study import Study

_MEAN_REMOVED = 0.75
_BLOCK_ROWS = 2048


@dataclass
class Encoder:
    """Encodes a table, and counts each column's missing and clamped cells."""

    study: Study
    table: Table
    decimal: str | None
    missing: Counter[str] = field(default_factory=Counter)
    clamped: Counter[str] = field(default_factory=Counter)

    @cached_property
    def _mark(self) -> str:
        rules: dict[str, Feature | Label] = {
            **self.study.features,
            self.study.label.column: self.study.label,
        }
        numeric = [name for name, each in rules.items() if each.range and name in self.table.names]
        return self.decimal or decimal_mark(self.table, numeric)

    def labels(self) -> tuple[Array, NDArray[np.bool_]]:
        """Each row's class or scaled target, and whether it has one."""
        label = self.study.label
        if label.range:
            numbers = self._numbers(label.column, label)
            return (TARGET_REACH * numbers).astype(np.float32), ~np.isnan(numbers)
        meanings = {word: n for n, words in enumerate(label.classes.values()) for word in words}
        classes = read_levels(self.table, label.column, meanings, label)
        return classes.astype(np.int64), classes != MISSING

    def feature(self, name: str) -> NDArray[np.float32]:
        """An image as (rows, inputs). Any other feature's inputs, unscaled, as (inputs, rows)."""
        feature = self.study.features[name]
        if feature.shape:
            chunks = read_images(self.table, name, feature.shape)
            return np.concatenate(
                [self._image(x, name, feature).astype(np.float32) for x in chunks]
            )
        if feature.range:
            encoded = np.empty((2, len(self.table)), np.float32)
            encoded[0] = self._numbers(name, feature)
            encoded[1] = absent = np.isnan(encoded[0])
            encoded[0, absent] = 0
        else:
            meanings = {level: index for index, level in enumerate(feature.levels or ())}
            levels = read_levels(self.table, name, meanings, feature)
            mean, absent = (
                np.float32(1 / feature.width if feature.width > 1 else 0),
                levels == MISSING,
            )
            encoded = (levels == np.arange(feature.width)[:, None]) - mean
            encoded[:, absent] = 0
        self.missing[name] = int(absent.sum())
        return encoded

    def joined(self, features: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        if self.study.image:
            return features[0]
        inputs = np.empty((len(self.table), self.study.inputs), np.float32)
        scale = INPUT_NORM / math.sqrt(len(features))
        for start in range(0, len(inputs), _BLOCK_ROWS):  # Transposing is quick within the cache.
            rows = slice(start, start + _BLOCK_ROWS)
            inputs[rows] = (np.concatenate([each[:, rows] for each in features]) * scale).T
        return inputs

    def _numbers(self, name: str, rules: Feature | Label) -> Array:
        numbers = read_numbers(self.table, name, rules.missing, lambda: self._mark)
        return self._in_range(numbers, name, rules)

    def _image(self, chunk: Array, name: str, feature: Feature) -> Array:
        """Channels first, each pixel less most of the mean of its own image and channel.

        Pixels share their brightness, and SGD would otherwise have to take small steps for its
        sake. What is left of the mean still tells the model how bright the image was.
        """
        pixels = self._in_range(chunk.transpose(0, 3, 1, 2).astype(np.float64), name, feature)
        if self.study.model.factory:  # Such a model expects [0, 1], and normalises for itself.
            return np.asarray(pixels.reshape(len(pixels), -1) / 2 + 0.5)
        pixels -= _MEAN_REMOVED * pixels.mean(axis=(2, 3), keepdims=True)
        return pixels.reshape(len(pixels), -1) * (IMAGE_NORM / math.sqrt(feature.width))

    def _in_range(self, numbers: Array, name: str, rules: Feature | Label) -> Array:
        """Clamps `numbers` and maps them onto [-1, 1], in place."""
        low, high = rules.range or ()
        self.clamped[name] += int(np.count_nonzero((numbers < low) | (numbers > high)))
        numbers.clip(low, high, out=numbers)
        numbers -= low / 2 + high / 2
        numbers /= (high - low) / 2
        return numbers


def as_picture(study: Study, inputs: Array) -> NDArray[np.uint8]:
    """An encoded image as (height, width, channels) again, for its own site's report."""
    pixels = inputs.reshape(study.image or ()).astype(np.float64)
    if not study.model.factory:
        pixels *= math.sqrt(pixels.size) / IMAGE_NORM
        pixels += _MEAN_REMOVED / (1 - _MEAN_REMOVED) * pixels.mean(axis=(1, 2), keepdims=True)
        pixels = pixels / 2 + 0.5
    return np.asarray((255 * pixels.clip(0, 1)).round(), np.uint8).transpose(1, 2, 0)


def as_target(label: Label, scaled: Array) -> Array:
    """A regression's targets or predictions in the label's own unit."""
    low, high = label.range or ()
    return np.asarray(low + (scaled.astype(np.float64) / TARGET_REACH + 1) / 2 * (high - low))
