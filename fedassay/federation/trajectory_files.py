"""A trajectory on disk: one safetensors file per round, and a manifest of their hashes."""

import hashlib
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedassay.errors import InputError
from fedassay.files import read_json, write_bytes, write_json
from fedassay.study import Study
from fedassay.valuation.models import build_model
from fedassay.valuation.trajectory import Trajectory


def _file(folder: Path, number: int) -> Path:
    return folder / f"round-{number:04d}.safetensors"


def save(folder: Path, study: Study, trajectory: Trajectory) -> None:
    """Round 0 holds the first checkpoint, and each later one its updates and their result."""
    folder.mkdir()
    hashes = []
    for number, checkpoint in enumerate(trajectory.checkpoints):
        updates = {"updates": trajectory.updates[number - 1]} if number else {}
        content = safetensors.numpy.save({"checkpoint": checkpoint, **updates})
        write_bytes(_file(folder, number), content)
        hashes.append(hashlib.sha256(content).hexdigest())
    manifest = {
        "study": study.digest(),
        "sites": dict(zip(study.sites, trajectory.weights.tolist(), strict=True)),
        "parameters": {name: list(p.shape) for name, p in build_model(study).named_parameters()},
        "sha256": hashes,
    }
    write_json(folder / "manifest.json", manifest)


def load(folder: Path) -> Trajectory:
    manifest = read_json(folder / "manifest.json")
    rounds = []
    for number, expected in enumerate(manifest["sha256"]):
        path = _file(folder, number)
        content = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(content).hexdigest() != expected:
            raise InputError(f"{path}: is missing or does not match its hash in the manifest.")
        rounds.append(safetensors.numpy.load(content))
    return Trajectory(
        checkpoints=np.stack([stored["checkpoint"] for stored in rounds]),
        updates=np.stack([stored["updates"] for stored in rounds[1:]]),
        weights=np.array(list(manifest["sites"].values())),
    )
