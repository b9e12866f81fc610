"""The tables and figures of `naive.py`. Without a folder, no figure is saved."""

import io
import sys
import time

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import halfnorm, kurtosis

INK, BLUE, GREEN, ORANGE, GREY = "#1d2733", "#1b6ca8", "#1a936f", "#e08e0b", "#8a94a0"
# The Hessian is computed in float32, so the sign of a smaller eigenvalue may be rounding.
ZERO = 1e-5
FLAT = 1e-2


def influence(folder, name, eigenvalues, damping, scores, sweep):
    """Each of `scores` is (records, validation points). The first point is the fixed one."""
    spectrum = {
        "smallest": eigenvalues.min(),
        "largest": eigenvalues.max(),
        f"share within {FLAT:g} of zero": np.mean(np.abs(eigenvalues) < FLAT),
        f"share within {ZERO:g} of zero": np.mean(np.abs(eigenvalues) < ZERO),
        f"share below {-ZERO:g}": np.mean(eigenvalues < -ZERO),
        "still negative after damping": np.sum(eigenvalues < -damping),
        "norm of the damped inverse": 1 / np.abs(eigenvalues + damping).min(),
    }
    show("Eigenvalues of the Hessian", pd.Series(spectrum))
    tails = {kind: tail(each) for kind, each in scores.items()}
    show("Influence on the fixed point", pd.DataFrame({k: x.iloc[0] for k, x in tails.items()}))
    show("Influence, median over points", pd.DataFrame({k: x.median() for k, x in tails.items()}))
    show("Clipped influence, median over points", sweep.rename(index="{:.0e}".format))

    figure, axes = panels(f"Influence in a small CNN on {name}", 2, 2, height=6.8)
    draw_spectrum(axes[0], eigenvalues)
    draw_tails(axes[1], {kind: np.abs(each[:, 0]) for kind, each in scores.items()})
    draw_sweep(*axes[2:], sweep)
    save(figure, folder, "influence")


def tail(scores):
    sizes = np.sort(np.abs(scores), axis=0)
    return pd.DataFrame(
        {
            "median magnitude": np.median(sizes, axis=0),
            "largest magnitude": sizes[-1],
            "largest / median": sizes[-1] / np.median(sizes, axis=0),
            "largest / mean": sizes[-1] / sizes.mean(axis=0),
            "share held by the top 1%": sizes[-(len(sizes) // 100) :].sum(0) / sizes.sum(0),
            "excess kurtosis": kurtosis(scores / sizes[-1]),
        }
    )


def draw_spectrum(axes, eigenvalues):
    positive = 10 ** np.arange(np.log10(ZERO), np.log10(np.abs(eigenvalues).max()) + 0.5, 0.5)
    edges = np.concatenate([-positive[::-1], positive])
    groups = {"negative": eigenvalues < -ZERO, "positive": eigenvalues > ZERO}
    groups["about zero"] = np.abs(eigenvalues) <= ZERO
    axes.axvspan(-FLAT, FLAT, color="#eef1f4")
    note = {"transform": axes.get_xaxis_transform(), "va": "top", "fontsize": 9}
    axes.text(-0.8 * FLAT, 0.97, f"within {FLAT:g}\nof zero", **note)
    for (label, chosen), colour in zip(groups.items(), (ORANGE, BLUE, GREY), strict=True):
        axes.hist(eigenvalues[chosen], edges, color=colour, edgecolor="white", label=label)
    axes.set_xscale("symlog", linthresh=ZERO, linscale=0.25)
    axes.set_xticks([-1, -1e-2, -1e-4, 0, 1e-4, 1e-2, 1, 1e2])
    axes.set(xlim=(4 * min(eigenvalues.min(), -FLAT), edges[-1]), ymargin=0.05)
    axes.set(title="The Hessian's spectrum", xlabel="Eigenvalue (log scale)", ylabel="Eigenvalues")
    axes.legend(frameon=False, fontsize=9, handlelength=1)


def draw_tails(axes, magnitudes):
    for (kind, sizes), colour in zip(magnitudes.items(), (BLUE, GREEN, ORANGE), strict=True):
        shares = np.arange(len(sizes), 0, -1) / len(sizes)
        axes.loglog(np.sort(sizes) / np.median(sizes), shares, color=colour, label=kind)
    normal = halfnorm.isf(shares) / halfnorm.median()
    axes.loglog(normal, shares, ":", color=GREY, label="a normal distribution")
    axes.set(title="Influence on one validation point", xlim=(1e-2, None))
    axes.set(xlabel="Magnitude / median magnitude", ylabel="Share of records at least as large")
    axes.legend(frameon=False, fontsize=9, loc="lower left", bbox_to_anchor=(0.3, 0))


def draw_sweep(ratios, ranks, sweep):
    ratios.loglog(sweep["bound / mean"], color=BLUE, label="worst case: the clip squared")
    ratios.loglog(sweep["largest / mean"], color=ORANGE, label="largest score seen")
    ratios.axhline(1, color=GREY, linestyle=":")
    ratios.set(title="Sensitivity of clipped influence", ylabel="Sensitivity / mean magnitude")
    ratios.set_ylim(0.5, 1e5)
    for column, colour in zip(sweep.columns[2:], (BLUE, ORANGE, GREY), strict=True):
        ranks.semilogx(sweep[column], color=colour, label=column)
    ranks.set(title="Clipped against unclipped ranking", ylabel="Correlation or share")
    for axes in (ratios, ranks):
        axes.set_xlabel("Clip")
        axes.legend(frameon=False, fontsize=9)


def shapley(folder, flips):
    groups = flips.groupby("estimator", sort=False)
    table = groups.max()
    table.insert(1, "one flip, least", groups["one flip"].min())
    show("Largest change / mean magnitude, at the worst flip", table)

    figure, (axes,) = panels("Shapley estimators on digits", 1, 1, height=4.0)
    bars = {"one flip": BLUE, "one flip, other records": GREEN, "two seeds, no flip": ORANGE}
    for n, (column, colour) in enumerate(bars.items()):
        places = np.arange(len(table)) + 0.27 * (n - 1)
        drawn = axes.bar(places, table[column], 0.25, color=colour, label=column)
        axes.bar_label(drawn, fmt="{:.1f}", fontsize=9)
    axes.axhline(1, color=INK, linestyle=":", linewidth=1)
    axes.set_xticks(range(len(table)), [name.replace(", ", ",\n") for name in table.index])
    axes.set(ylabel="Largest change / mean magnitude", ymargin=0.2)
    axes.legend(frameon=False, fontsize=9, ncols=3, loc="upper center")
    save(figure, folder, "shapley")


def composition(folder, name, epsilon, draws):
    groups = draws.groupby(["records", "kind"])
    middle, low, high = (groups.quantile(q).unstack() for q in (0.5, 0.1, 0.9))
    show("Noise per query and noise once, median over draws", middle)

    figure, pair = panels(f"TracIn on {name} at validation epsilon {epsilon:g}", 1, 2, height=3.8)
    kinds = {"per query": (ORANGE, "noise per query"), "once": (BLUE, "noise once (fedassay)")}
    for axes, measure in zip(pair, ("noise / mean", "rank correlation"), strict=True):
        for kind, (colour, label) in kinds.items():
            axes.semilogx(middle[measure, kind], "o-", color=colour, markersize=4, label=label)
            band = low[measure, kind], high[measure, kind]
            axes.fill_between(middle.index, *band, color=colour, alpha=0.15, linewidth=0)
        axes.set_xlabel("Records valued")
    pair[0].axhline(1, color=GREY, linestyle=":")
    pair[0].set(yscale="log", ylabel="Mean noise / mean magnitude of values")
    pair[0].legend(frameon=False, fontsize=9)
    floor = pair[1].plot(middle["rank correlation", "clip alone"], "--", color=GREY)
    pair[1].legend(floor, ["the clip, with no noise"], frameon=False, fontsize=9)
    pair[1].set_ylabel("Rank correlation with exact values")
    save(figure, folder, "composition")


def panels(title, rows, columns, *, height):
    figure = Figure(figsize=(9.6, height), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def save(figure, folder, name):
    if folder:
        figure.savefig(drawn := io.BytesIO(), format="png", dpi=100)
        # A palette makes the file far smaller.
        small = Image.open(drawn).convert("RGB").quantize(128)
        small.save(folder / f"naive-{name}.png", optimize=True)


def show(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.3g}'.format)}", flush=True)
    print(f"({time.process_time():.0f} s of CPU so far)", file=sys.stderr)
