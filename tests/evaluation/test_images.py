"""The benchmarks' image readers, on files made here in each format."""

import gzip
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

READERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "images.py"))
BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]


def test_cifar_planes_become_channels(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
    (folder := tmp_path / "cifar-10-batches-bin").mkdir()
    for label, (name, picture) in enumerate(zip(BATCHES, pictures, strict=True)):
        planes = b"".join(picture[:, :, colour].tobytes() for colour in range(3))
        (folder / f"{name}.bin").write_bytes(bytes([label]) + planes)
    name, train, test = READERS["load"](tmp_path)
    assert (name, list(train[1]), list(test[1])) == ("CIFAR-10", [0, 1, 2, 3, 4], [5])
    assert np.array_equal(np.concatenate([train[0], test[0]]), pictures)
    (folder / "test_batch.bin").write_bytes(bytes(3000))
    with pytest.raises(SystemExit, match=r"test_batch\.bin: not a whole batch"):
        READERS["load"](folder)


def test_cifars_python_version_is_refused(tmp_path):
    (tmp_path / BATCHES[0]).touch()
    with pytest.raises(SystemExit, match="cifar-10-binary"):
        READERS["load"](tmp_path)


def test_idx_files_gzipped_or_not(tmp_path):
    images = struct.pack(">4i", 2051, 2, 2, 3) + bytes(range(12))
    for prefix in ("train", "t10k"):
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2B", 2049, 2, 7, 1))
    _, train, test = READERS["read_idx"](tmp_path, "MNIST")
    assert np.array_equal(train[0], np.arange(12).reshape(2, 2, 3, 1))
    assert list(test[1]) == [7, 1]
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images[:-1]))
    with pytest.raises(SystemExit, match="not a whole IDX file"):
        READERS["read_idx"](tmp_path, "MNIST")
