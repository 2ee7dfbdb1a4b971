"""`metafit-failures.csv`: a run's failed pairs, in a form that is safe to open and to publish."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from metafit.batch.names import with_hash
from metafit.batch.results import Results
from metafit.batch.stamps import digest
from metafit.datasets.pairs import Pair, Pairs
from metafit.files import write_atomically
from metafit.progress import printable

# Where a spreadsheet would start a formula. In many countries it splits cells at semicolons.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@])')


def list_failures(failures: Mapping[Pair, str], pairs: Pairs, results: Results) -> Path | None:
    """Replace the list that the same command left, and return its path if anything failed.

    The list of a run with other inputs is left alone, and this one's name then gets a suffix.
    """
    outputs = results.outputs
    run = digest(*map(results.origin, [*outputs.arguments, *pairs.folders]))
    plain = outputs.output / "metafit-failures.csv"
    for earlier in (plain, with_hash(plain, run)):
        if earlier.is_file() and run.encode() in earlier.read_bytes():
            earlier.unlink()
    if not failures:
        return None
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["person", "garment", "mask", "error", "run", "mode"])
    for pair, error in failures.items():
        # Longest first, since one path may be a part of another.
        for path in sorted(outputs.inputs(pair), key=lambda path: -len(str(path))):
            error = error.replace(str(path), pairs.name(path))
        cells = [*(pairs.name(photo) if photo else "" for photo in pair[:3]), error]
        writer.writerow(
            [*(_FORMULA.sub(r"\1'", printable(cell)) for cell in cells), run, pair.mode]
        )
    path = with_hash(plain, run) if plain.exists() else plain
    write_atomically(path, table.getvalue().encode())
    return path
