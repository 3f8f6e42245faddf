"""The README's chart: time per training step, one panel per model."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.results import CellResults, Results, conditions, figure, placement

SERIES = {
    "stock": ("nn.DataParallel", "#8a8f98"),
    "stock-threads": ("nn.DataParallel, threads kept", "#c9cdd3"),
    "fxdp": ("fxdp (speed-up over nn.DataParallel)", "#0b6bcb"),
}
TITLES = {
    "resnet50": "ResNet-50",
    "mobilenet_v3": "MobileNetV3",
    "vit_b_16": "ViT-B/16",
    "bert-base": "BERT-base",
    "gpt2": "GPT-2",
}
BAR = 0.27


def chartable(results: Results) -> list[CellResults]:
    return [cell for cell in results["cells"] if figure(cell, "fxdp") and figure(cell, "stock")]


def draw(results: Results, path: Path) -> None:
    cells = chartable(results)
    models = [model for model in TITLES if any(cell["model"] == model for cell in cells)]
    counts = sorted({cell["replicas"] for cell in cells})
    chart = Figure(figsize=(max(8.5, 2.1 * len(models)), 1.7 + 0.85 * len(counts)), layout="constrained")
    grid = chart.add_gridspec(2, 1, height_ratios=[0.8, 0.9 + 0.85 * len(counts)])
    heading, body = chart.add_subfigure(grid[0]), chart.add_subfigure(grid[1])
    heading.text(0.01, 0.7, "Milliseconds per training step (shorter is better)", size=13, weight="bold")
    heading.text(0.01, 0.44, conditions(results), size=9.5)
    heading.text(0.01, 0.2, f"{_sentence(placement(results))}. Each panel has its own scale.", size=9.5)

    panels = body.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for panel, model in zip(panels, models, strict=True):
        _draw_model(panel, [cell for cell in cells if cell["model"] == model], counts)
    panels[0].set_yticks(range(len(counts)), [f"{count} replicas" for count in counts])
    panels[0].set_ylim(len(counts) - 0.5, -0.5)
    shown = [SERIES[row] for row in SERIES if any(figure(cell, row) for cell in cells)]
    keys = [Patch(color=colour, label=name) for name, colour in shown]
    body.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    save(chart, path)


def save(chart: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.hashsalt": "fxdp"}):  # with no date either, equal figures give an equal file
        chart.savefig(path, dpi=150, metadata={"Date": None})


def _draw_model(panel: Axes, cells: list[CellResults], counts: list[int]) -> None:
    for cell in cells:
        for offset, (row, (_, colour)) in enumerate(SERIES.items(), start=-1):
            if ms := figure(cell, row):
                bars = panel.barh(counts.index(cell["replicas"]) + offset * BAR, ms, 0.92 * BAR, color=colour)
                if row == "fxdp":
                    text = f"{ms:,.0f} ({figure(cell, 'stock') / ms:.1f}\N{MULTIPLICATION SIGN})"
                    panel.bar_label(bars, [text], padding=3, size=9, color=colour, weight="bold")
                else:
                    panel.bar_label(bars, [f"{ms:,.0f}"], padding=3, size=9)
    panel.set_title(TITLES[cells[0]["model"]], loc="left", size=11)
    panel.margins(x=0.35)  # room for the labels
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
