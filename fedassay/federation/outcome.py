"""The coordinator's results. All of them follow from releases and the public study."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from fedassay.arrays import Array, Arrays
from fedassay.errors import AlteredError
from fedassay.federation.receipts import Receipts
from fedassay.files import FORMAT, write_bytes, write_csv, write_json
from fedassay.nodes.releases import site_plan
from fedassay.nodes.signed_run import SignedRun
from fedassay.study import Study
from fedassay.valuation.models import build_model, trainable, unflatten
from fedassay.valuation.site_values import build_up


def save(folder: Path, study: Study, run: SignedRun, kept: Receipts, seed: int | None) -> None:
    """Write the site values and, last, the summary."""
    if (release := kept.reply(len(study.sites), "validate", run.as_request())) is None:
        raise AlteredError("The receipts lack the validator's release.")
    epsilons = []
    for party in range(len(study.parties)):
        # A site that was gone by the end may have answered rounds that never arrived.
        spent = kept.reply(party, "spent", {})
        epsilon = study.cost(party)[0] if spent is None else float(spent["epsilon"])
        epsilons.append(epsilon if epsilon >= 0 else math.inf)
    _save_summary(folder, study, release, epsilons, run.present, seed)


def save_model(folder: Path, study: Study, checkpoint: Array) -> None:
    """The whole state dict, in which a tied parameter stands under each of its names."""
    model = build_model(study)
    trained = unflatten(model, torch.tensor(checkpoint))
    latest = {id(each): trained[name] for name, each in trainable(model).items()}
    tensors = {
        name: latest.get(id(each), each).detach().clone(memory_format=torch.contiguous_format)
        for name, each in model.state_dict(keep_vars=True).items()
    }
    about = json.dumps({"format": FORMAT, "study": study.digest()})
    write_bytes(folder / "model.safetensors", safetensors.torch.save(tensors, {"fedassay": about}))


def training_sd(study: Study, noise_multiplier: float, direction_norm: float) -> float:
    """The spread of the part of a site's value that is the site's own DP-SGD noise.

    That noise is isotropic, so along the direction it has the deviation of one coordinate. A
    site's weight cancels its batch size, which makes the figure the same for every site.
    """
    training = study.training
    per_step = noise_multiplier * training.clip
    step_size = training.learning_rate / (training.sample_rate * study.units)
    return step_size * per_step * math.sqrt(training.local_steps) * direction_norm


def _save_summary(
    folder: Path,
    study: Study,
    release: Arrays,
    epsilons: Sequence[float],
    present: Array,
    seed: int | None,
) -> None:
    """`epsilons` has each site's in the study's order, and then the validator's."""
    curves, curve_sds = build_up(release["site_values"], float(release["sd"]), present)
    sds = np.hypot(curve_sds, release["count_error"] * curves)
    write_csv(
        folder / "sites.csv",
        {"site": study.sites, "value": curves[-1].tolist(), "value_sd": sds[-1].tolist()},
    )
    multiplier = site_plan(study)["update"].cost.noise_multiplier
    every_round = training_sd(study, multiplier, float(release["direction_norm"]))
    reasons = study.not_private_because(seed)
    sites = {
        name: {
            "value": float(curves[-1, index]),
            "value_sd": float(sds[-1, index]),
            "training_sd": every_round * math.sqrt(present[:, index].mean()),
            "epsilon": epsilons[index],
            "delta": study.training.delta,
            "noise_multiplier": multiplier,
            "absent": (np.flatnonzero(~present[:, index]) + 1).tolist(),
            "records": site.units,
            "by_round": curves[:, index].tolist(),
            "by_round_sd": sds[:, index].tolist(),
        }
        for index, (name, site) in enumerate(study.sites.items())
    }
    public = study.validation.protection == "public"
    summary = {
        "study": study.name,
        "earlier": study.original.digest() if study.earlier else None,
        "private": not reasons,
        "not_private_because": reasons,
        "synthetic": study.synthetic,
        "method": study.valuation.method,
        "protection": study.validation.protection,
        "sites": sites,
        "validator": {
            "name": study.validator.name,
            "epsilon": epsilons[-1],
            "delta": None if public else study.validation.delta,
            "count_error": float(release["count_error"]),
        },
    }
    write_json(folder / "summary.json", summary)
