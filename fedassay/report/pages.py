"""The three kinds of page. Each function reads one party's folder and no other."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fedassay.federation.folders import Folders
from fedassay.federation.results import read_table
from fedassay.files import read_json, read_study, write_bytes
from fedassay.report import plots, readings

_LISTED = 10
_SUSPECTS = 20
_MOST_DROWNED = 2000

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("fedassay.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=readings.number, spent=readings.spent, commas="{:,}".format)


def write_reports(folders: Folders) -> None:
    """The coordinator's comes last, since it marks a run as finished."""
    validator_page(folders.validator)
    for name in read_study(folders.coordinator).sites:
        site_page(folders.site(name))
    coordinator_page(folders.coordinator)


def _write(folder: Path, template: str, facts: dict[str, Any], **content: object) -> None:
    page = _templates.get_template(template).render(
        study=read_study(folder), facts=facts, **content
    )
    write_bytes(folder / "report.html", page.encode())


def coordinator_page(folder: Path) -> None:
    summary = read_json(folder / "summary.json")
    sites = readings.site_readings(summary)
    _write(
        folder,
        "coordinator.html",
        summary,
        sites=sites,
        total=readings.total(summary),
        cautions=readings.cautions(summary),
        drowned=[site.name for site in sites if site.verdict == readings.DROWNED],
        unsure=[site.name for site in sites if site.verdict == readings.WITHIN_TRAINING_NOISE],
        values_plot=plots.site_values(sites),
        build_up_plot=plots.build_up(sites),
        most_series=plots.MOST_SERIES,
    )


def validator_page(folder: Path) -> None:
    metrics = read_json(folder / "metrics.json")
    _write(
        folder,
        "validator.html",
        metrics,
        cautions=readings.validator_cautions(metrics["count_error"]),
        loss_plot=plots.loss_curve(metrics["losses"]),
    )


def site_page(folder: Path) -> None:
    summary = read_json(folder / "summary.json")
    table = read_table(folder / "values.csv").join(
        read_table(folder / "labels.csv").drop(columns="id")
    )
    scored = table.dropna(subset="value").assign(
        margin=lambda rows: readings.Z95 * np.hypot(rows["value_sd"], rows.get("sketch_sd", 0))
    )
    lost = (scored["value"].abs() <= scored["margin"]) & (scored["margin"] > 0)
    signs = scored["value"].apply(
        lambda value: "helped" if value > 0 else "hurt" if value else "no effect"
    )
    scored["verdict"] = signs.mask(lost, readings.DROWNED)
    by_label = {str(label): rows["value"].to_numpy() for label, rows in scored.groupby("label")}
    suspects = scored[scored["label"] != scored["predicted"]]
    drowned = scored[lost]
    _write(
        folder,
        "site.html",
        summary,
        cautions=readings.validator_cautions(summary["count_error"])
        + readings.absence("This site", summary["absent"], read_study(folder).training.rounds),
        scored=len(scored),
        not_scored=table.loc[table["note"] != "", "note"].value_counts().to_dict(),
        helpful=int((scored["verdict"] == "helped").sum()),
        harmful=int((scored["verdict"] == "hurt").sum()),
        sketch_error=scored["sketch_sd"].median() / scored["value"].std()
        if "sketch_sd" in scored
        else None,
        drowned=len(drowned),
        drowned_ids=drowned["id"].head(_MOST_DROWNED).tolist(),
        by_label={label: (len(values), values.mean()) for label, values in by_label.items()},
        most=scored.nlargest(_LISTED, "value").to_dict("records"),
        least=scored.nsmallest(_LISTED, "value").to_dict("records"),
        disputed=len(suspects),
        suspects=suspects.nlargest(_SUSPECTS, "suspicion").to_dict("records"),
        plot=plots.value_distribution(by_label, scored["margin"].median()) if by_label else None,
    )
