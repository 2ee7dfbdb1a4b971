"""A comparison as a bar chart."""

import io

from matplotlib.figure import Figure

from metafit.bench.compare import OURS, Comparison


def draw_chart(comparison: Comparison, image_format: str) -> bytes:
    entries = sorted(comparison.entries, key=lambda entry: -entry.latency.p50_ms)
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(entries)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [entry.name for entry in entries],
        [entry.latency.p50_ms for entry in entries],
        color=["#1f6feb" if entry.name.startswith(OURS) else "#a8b1bb" for entry in entries],
    )
    errors = ["not finite" if e.psnr_db is None else f"{e.psnr_db:.0f} dB" for e in entries]
    labels = [f"{e.latency.p50_ms:.4g} ms, {db}" for e, db in zip(entries, errors, strict=True)]
    axes.bar_label(bars, labels, padding=4)
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("median latency in ms, with PSNR against PyTorch in FP32")
    title = "{architecture} {size}, {precision}, batch {batch}, on {device}"
    axes.set_title(title.format_map(comparison.setting), loc="left", parse_math=False)
    content = io.BytesIO()
    figure.savefig(content, format=image_format, dpi=110)
    return content.getvalue()
