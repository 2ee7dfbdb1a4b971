"""A table as a chart: bars for what each bundle costs, and intervals for its quality."""

import io
import textwrap
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator

from metafit.bench.table import COLUMNS, CONFIDENCE, Estimate, Row, Table
from metafit.progress import counted
from metafit.sheets import lettering

_FIRST, _OTHERS = "#7d8791", "#1f6feb"
_NAME_WIDTH = 28


def draw_chart(table: Table, image_format: str) -> bytes:
    """Draw the table as "png" or "svg"."""
    rows, measures = table.rows, list(table.rows[0].quality)
    costs = {
        "median time, ms": [row.latency.p50_ms for row in rows],
        "size, MB": [row.size_bytes / 1e6 for row in rows],
        "host memory, MB": [(row.peak_host_bytes or 0) / 1e6 for row in rows],
        "GPU memory, MB": [(row.peak_device_bytes or 0) / 1e6 for row in rows],
    }
    costs = {title: values for title, values in costs.items() if any(values)}
    # A user's own settings could have TeX, or mathtext, read a bundle's name.
    with matplotlib.rc_context({"text.usetex": False, "text.parse_math": False}):
        bands = 2 if measures else 1
        figure = Figure(figsize=(11, bands * (1.2 + 0.45 * len(rows))), layout="constrained")
        upper, *lower = figure.subfigures(bands, squeeze=False)[:, 0]
        where = table.setting.get("device") or table.setting["processor"]
        upper.suptitle(f"Batch {table.setting['batch']}, on {where}", x=0.01, ha="left")
        panels = upper.subplots(1, len(costs), sharey=True, squeeze=False)[0]
        for axes, (title, values) in zip(panels, costs.items(), strict=True):
            bars = axes.barh(range(len(rows)), values, color=[_FIRST, *[_OTHERS] * len(rows)])
            labels = [f"{x:.{0 if x >= 100 else 1}f}" if x else "" for x in values]
            axes.bar_label(bars, labels, padding=3)
            axes.margins(x=0.25)
            _label(axes, title, rows)
        for band in lower:
            heading = f"Against the real photos, on {counted(len(table.pairs), 'pair')}"
            detail = (
                f"each mean, placed at its difference from the first ({CONFIDENCE:.0%} interval)"
            )
            band.suptitle(f"{heading}: {detail}", x=0.01, ha="left")
            panels = band.subplots(1, len(measures), sharey=True, squeeze=False)[0]
            for axes, key in zip(panels, measures, strict=True):
                _differences(axes, key, rows)
        content = io.BytesIO()
        metadata = {"Title": "metafit-bench chart"}
        figure.savefig(content, format=image_format, dpi=110, metadata=metadata)
    return content.getvalue()


def _differences(axes: Axes, key: str, rows: Sequence[Row]) -> None:
    column = COLUMNS[key]
    axes.axvline(0, color="#d0d7de", zorder=0)
    for at, row in enumerate(rows):
        difference, colour = row.difference.get(key, Estimate(0)), _OTHERS if at else _FIRST
        if difference.low is not None and difference.high is not None:
            axes.plot([difference.low, difference.high], [at, at], color=colour)
        axes.plot(difference.mean, at, "o", color=colour)
        mean = f"{row.quality[key]:.{column.decimals}f}"
        axes.annotate(mean, (difference.mean, at), (0, 6), textcoords="offset points", ha="center")
    axes.margins(x=0.3)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    _label(axes, f"{column.title}, {column.better} is better", rows)


def _label(axes: Axes, title: str, rows: Sequence[Row]) -> None:
    names, fonts = zip(*(lettering(row.name) for row in rows), strict=True)
    wrapped = [textwrap.fill(name, _NAME_WIDTH) for name in names]
    axes.set_yticks(range(len(rows)), wrapped)
    for label, font in zip(axes.get_yticklabels(), fonts, strict=False):
        if isinstance(font.path, str):
            label.set_fontproperties(FontProperties(fname=font.path))
    axes.set(xlabel=title, ylim=(len(rows) - 0.5, -0.8))
    axes.spines[["top", "right"]].set_visible(False)
