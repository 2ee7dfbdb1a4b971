"""What metafit-bench prints for several bundles."""

import textwrap
import unicodedata
from collections import Counter
from collections.abc import Iterator

from metafit.bench.table import COLUMNS, CONFIDENCE, Estimate, Row, Table
from metafit.progress import counted, printable

_FACTS = ("architecture", "size", "precision", "backend", "device", "fit", "old_clothes")
_DECIMALS = {"disk MB": 1}
_REASONS_SHOWN = 5


def table_lines(table: Table) -> list[str]:
    """Lay out a line for each bundle, with its differences from the first on a line below it."""
    first = table.rows[0]
    facts = [key for key in _FACTS if any(key in row.setting for row in table.rows)]
    lines = []
    for row in table.rows:
        named = {"bundle": printable(row.name), **{key: row.setting.get(key, "") for key in facts}}
        lines.append(named | _figures(row))
        if row is not first:
            lines.append(_differences(row, first))
    titles = [title for title in lines[0] if any(line.get(title) for line in lines)]
    cells = [titles, *([line.get(title, "") for title in titles] for line in lines)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - _width(cell))
        return cell + gap if at <= len(facts) else gap + cell

    laid_out = ["  ".join(padded(*each) for each in enumerate(line)).rstrip() for line in cells]
    return [*laid_out, "", *_footer(table)]


def _megabytes(row: Row) -> dict[str, float | None]:
    sizes = {"disk": row.size_bytes, "host": row.peak_host_bytes, "GPU": row.peak_device_bytes}
    return {f"{where} MB": size and size / 1e6 for where, size in sizes.items()}


def _figures(row: Row) -> dict[str, str]:
    cells = {"p50 ms": f"{row.latency.p50_ms:.2f}"}
    for title, size in _megabytes(row).items():
        cells[title] = f"{size:.{_DECIMALS.get(title, 0)}f}" if size else ""
    return cells | {
        COLUMNS[k].title: f"{x:.{COLUMNS[k].decimals}f}" for k, x in row.quality.items()
    }


def _differences(row: Row, first: Row) -> dict[str, str]:
    cells = {"p50 ms": f"×{_with_margin(row.time_ratio, '', 2)}"} if row.time_ratio else {}
    for title, size in _megabytes(row).items():
        if size and (other := _megabytes(first)[title]):
            cells[title] = f"{size - other:+z.{_DECIMALS.get(title, 0)}f}"
    for key, difference in row.difference.items():
        cells[COLUMNS[key].title] = _with_margin(difference, "+", COLUMNS[key].decimals)
    return cells


def _with_margin(estimate: Estimate, sign: str, decimals: int) -> str:
    mean = f"{estimate.mean:{sign}z.{decimals}f}"
    if estimate.low is None or estimate.high is None:
        return mean
    return f"{mean} ±{(estimate.high - estimate.low) / 2:.{decimals}f}"


def _footer(table: Table) -> Iterator[str]:
    basis = [f"{counted(table.rows[0].latency.runs, 'run')} of each, in turns."]
    if table.pairs:
        basis.append(f"Quality is against the real photos of {counted(len(table.pairs), 'pair')}.")
        basis.append(f"Higher is better{', but lower for LPIPS' * ('lpips' in table.pairs[0])}.")
    if len(table.rows) > 1:
        basis.append(
            f"Under a row is how it differs from the first, ± {CONFIDENCE:.0%} confidence."
        )
    for paragraph in (" ".join(basis), *table.notes):
        yield textwrap.fill(printable(paragraph), 100, break_on_hyphens=False)
    if table.left_out:
        yield f"Left out of every row: {counted(len(table.left_out), 'pair')}."
        reasons = Counter(
            f"in {', '.join(each['bundles'])}: " * bool(each["bundles"]) + each["reason"]
            for each in table.left_out
        )
        yield from (f"  {printable(reason)}" for reason, _ in reasons.most_common(_REASONS_SHOWN))
        if len(reasons) > _REASONS_SHOWN:
            yield "  and more, which --json lists"


def _width(text: str) -> int:
    """Count the terminal's columns: a combining accent takes none, and a Chinese letter two."""
    letters = (letter for letter in text if not unicodedata.combining(letter))
    return sum(1 + (unicodedata.east_asian_width(letter) in ("W", "F")) for letter in letters)
