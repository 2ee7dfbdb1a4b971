"""A run's sheets. They are drawn from the files, so they show kept results and Ray's too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice, product, takewhile
from pathlib import Path

from PIL import Image

from metafit.batch.pools import thread_pool
from metafit.batch.results import Results
from metafit.batch.stamps import SHEET_MARK, encoded, set_aside
from metafit.bundle import Bundle
from metafit.datasets.pairs import Pair, Pairs
from metafit.errors import InputError
from metafit.files import check_replaceable, write_atomically
from metafit.images import Fit, garment_pixels, person_pixels
from metafit.machine import pool_threads
from metafit.pipelines.table import pipeline_for
from metafit.progress import printable, progress
from metafit.runtime.bounded_cache import BoundedCache
from metafit.sheets import Picture, sheet

_PAIRS_ON_A_PAGE = 24
_GRID_SIDE = 8  # people, and garments

_Cells = Sequence[Picture | str]
ResultOf = Callable[[Pair], Path | None]
"""Gives the path of a pair's result, or None if the pair failed."""


def write_sheets(
    pairs: Pairs, result_of: ResultOf, results: Results, bundle: Bundle, fit: Fit
) -> None:
    """Write a grid of people by garments or, for listed pairs or just one, a row for each pair."""
    size, piped = bundle.network.signature.size, results.reader.piped

    cell_bytes = 3 * size[0] * size[1]
    recent = BoundedCache[_Cells](4 * _PAIRS_ON_A_PAGE * cell_bytes, lambda x: len(x) * cell_bytes)

    def framed(path: Path | None) -> Picture | str:
        with suppress(InputError):
            if path:
                photo = piped.get(path) or path
                return (recent.get(path) or recent.put(path, [person_pixels(photo, size, fit)]))[0]
        return "failed"

    def with_mask(garment: Path, mask: Path | None) -> _Cells:
        if "mask" not in pipeline_for(bundle).stage_names:
            return (framed(garment),)
        key, files = (
            (garment, mask),
            (piped.get(garment) or garment, mask and piped.get(mask, mask)),
        )
        with suppress(InputError):
            return recent.get(key) or recent.put(key, garment_pixels(*files, size, fit))
        return framed(garment), "no mask"

    def grids() -> Iterator[Image.Image]:
        starts = [range(0, len(side), _GRID_SIDE) for side in (pairs.garments, pairs.people)]
        for left, top in progress([*product(*starts)], "drawing sheets"):
            garments = [each[:2] for each in pairs.garments[left : left + _GRID_SIDE]]
            shown = pool.map(with_mask, *zip(*garments, strict=True))
            rows = [
                pool.map(framed, [person, *(result_of(Pair(person, *each)) for each in garments)])
                for person in pairs.people[top : top + _GRID_SIDE]
            ]
            heads = zip(("garment", "mask"), *shown, strict=False)
            titles = ["", *(printable(path.stem) for path, _ in garments)]
            yield sheet([*heads, *map(list, rows)], titles)

    def lists() -> Iterator[Image.Image]:
        done = filter(result_of, progress(pairs, "drawing sheets", len(pairs)))
        across = 3 if len(pairs) <= 4 else 9
        while shown := list(islice(done, _PAIRS_ON_A_PAGE)):
            paths = [path for pair in shown for path in (*pair[:2], result_of(pair))]
            cells = list(pool.map(framed, paths))
            rows = [cells[at : at + across] for at in range(0, len(cells), across)]
            yield sheet(rows, ["person", "garment", "result"] * (len(rows[0]) // 3))

    is_grid = pairs.listed is None and not results.outputs.single and any(map(result_of, pairs))
    with thread_pool(pool_threads()) as pool:
        _write_pages(grids() if is_grid else lists(), Path(results.outputs.sheet or ""))


def _write_pages(pages: Iterator[Image.Image], first: Path) -> None:
    paths = chain([first], (first.with_stem(f"{first.stem}-{number}") for number in count(2)))
    for page in pages:
        check_replaceable(path := next(paths), "sheet", SHEET_MARK)
        write_atomically(path, encoded(page, path.suffix, "sheet"))
    with suppress(InputError):  # A longer sheet's last pages would pass for this one's.
        for left_over in takewhile(Path.is_file, paths):
            check_replaceable(left_over, "sheet", SHEET_MARK)
            set_aside(left_over)
