"""Image data sets for the benchmarks: Fashion-MNIST, any folder of IDX files, or CIFAR-10."""

import gzip
import math
import os
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

FASHION = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_CLASSES = 10

Labelled = tuple[np.ndarray, np.ndarray]
"""Images as uint8 (records, height, width, channels), and labels as int64."""


class Images(NamedTuple):
    name: str
    train: Labelled
    test: Labelled


def load(cifar: str | Path | None = None) -> Images:
    """Fashion-MNIST, or CIFAR-10 when its folder is given."""
    if cifar is not None:
        return read_cifar(Path(cifar))
    if not FASHION.is_dir():
        raise SystemExit(
            "Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to its folder."
        )
    return read_idx(FASHION, "Fashion-MNIST")


def read_idx(folder: str | Path, name: str) -> Images:
    """A folder with MNIST's four file names, gzipped or not."""

    def part(prefix: str) -> Labelled:
        images = _idx_array(Path(folder), f"{prefix}-images-idx3-ubyte", axes=3)
        labels = _idx_array(Path(folder), f"{prefix}-labels-idx1-ubyte", axes=1)
        if len(images) != len(labels):
            raise SystemExit(f"{folder}: {len(images)} {prefix} images, but {len(labels)} labels.")
        return images[..., None].copy(), labels.astype(np.int64)

    return Images(name, part("train"), part("t10k"))


def _idx_array(folder: Path, name: str, *, axes: int) -> np.ndarray:
    path = folder / f"{name}.gz" if (folder / f"{name}.gz").exists() else folder / name
    content, start = _read(path), 4 + 4 * axes
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, axes]) or len(content) != start + math.prod(shape):
        raise SystemExit(f"{path}: not a whole IDX file of bytes with {axes} axes.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_cifar(folder: Path) -> Images:
    """The binary version: the folder `cifar-10-batches-bin`, or the one that holds it."""
    if (folder / "cifar-10-batches-bin").is_dir():
        folder = folder / "cifar-10-batches-bin"
    pickled = any((folder / name).exists() for name in ("data_batch_1", "cifar-10-batches-py"))
    if pickled and not (folder / "data_batch_1.bin").exists():
        raise SystemExit(
            f"{folder}: this is CIFAR-10's Python version, whose pickles could run code. Unpack "
            "cifar-10-binary.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html instead."
        )

    def part(*names: str) -> Labelled:
        rows = np.concatenate([_cifar_rows(folder / f"{name}.bin") for name in names])
        images = rows[:, 1:].reshape(-1, *_CIFAR_SHAPE).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(images), rows[:, 0].astype(np.int64)

    return Images("CIFAR-10", part(*(f"data_batch_{n}" for n in range(1, 6))), part("test_batch"))


def _cifar_rows(path: Path) -> np.ndarray:
    """Each row is a label, then the red, green and blue planes."""
    content, width = np.frombuffer(_read(path), np.uint8), 1 + math.prod(_CIFAR_SHAPE)
    if not content.size or content.size % width or content[::width].max() >= _CIFAR_CLASSES:
        raise SystemExit(f"{path}: not a whole batch of CIFAR-10's binary version.")
    return content.reshape(-1, width)


def _read(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise SystemExit(f"{path}: cannot be read ({error}).") from None
