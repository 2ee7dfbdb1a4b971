"""Reading a pairs file, which has one separator and at most one header."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from metafit.errors import InputError
from metafit.images import PHOTO_SUFFIXES

log = logging.getLogger(__name__)

_ENDING = r"\.[a-zA-Z][a-zA-Z0-9]{1,4}"
_FILE_NAME = re.compile(f".+{_ENDING}")
_PHOTO = re.compile(rf"(?:{'|'.join(map(re.escape, PHOTO_SUFFIXES))})\b", re.IGNORECASE)
_SHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([\s,;|]|$)")
_PERSON, _GARMENT = "person|people|model|human", "garment|cloth(?:es|ing)?|t?shirt|product"
_PICTURE = "(?:(?:file|path|photo|picture|image|img|shot)s?(?:name)?)"
_CATEGORY = re.compile(rf"(?:(?:{_GARMENT})[ _-]?)?(?:category|mode|type|kind)", re.IGNORECASE)
_ORDER = (
    "reading %s with the %s first; PASTA-GAN++'s own lists have the garment first. "
    "A first line `garment person` or `person garment` settles the order"
)
_HEADINGS = [  # of each column, the likeliest first
    [role, f"{_PICTURE}+(?:{word})|(?:{word}){_PICTURE}+", f"(?:{word})(?:s|name|id)?", *other]
    for role, word, *other in (
        ("person", _PERSON, "(?:image|img?)s?(?:name|path|file)?"),
        ("garment", _GARMENT, "cname"),
        ("mask", f"(?:{_GARMENT})?(?:mask|edge)"),
    )
]


def read_names(
    path: Path, is_stem: Callable[[str], bool], garment_first: bool | None = None
) -> Iterator[tuple[str, ...]]:
    """Yield each row's person, garment, mask and category. The last two may be empty.

    `is_stem` says whether a word is a photo's stem: such a first row is a mistake, not a title.
    `garment_first` is given where the order is in doubt. A header overrules it.
    """
    columns = assumed = [1, 0] if garment_first else [0, 1]
    header, started = list[str](), False
    expected = "two file names, quoted if need be; more columns need a header like `person,garment`"
    for number, line, cells in _rows(path):
        at_top = not started and not header
        # A table's first cell may start with # too: a heading, an order number or #N/A.
        in_table = r"#[\t,;|]" if at_top else r"#[^\s#].*[\s,;|]" if 0 not in columns else "$"
        is_comment = line[0] == "#" and not (_SHEET_ERROR.match(line) or re.match(in_table, line))
        # Two words are a header however they are spaced, and in a comment, as NumPy writes it.
        if at_top and (is_comment or cells[0].strip("#")):
            words = re.findall(r"[^\s,;|#]+", line)
            if len(words) == 2 and (found := _columns(words)):
                columns, cells = found, words
        if is_comment:
            if re.match(r"#+[^#\s]", line) and _names(cells, columns, header):
                log.warning("%s, line %d is a comment; quote a name with a #", path, number)
        elif names := _names(cells, columns, header):
            if not started and columns is assumed and garment_first is not None:
                log.warning(_ORDER, path, "garment" if garment_first else "person")
            started = True
            yield names
        elif at_top and (found := _columns(cells)):
            columns, header = found, cells
            expected = (
                f"file names under {cells[found[0]]!r} and {cells[found[1]]!r} of line {number}"
            )
        elif at_top and not _could_be_a_row(line, [cell for cell in cells if cell], is_stem):
            log.warning("%s, line %d names no photo; passed over: %r", path, number, line[:60])
        elif cells != header:  # joined files repeat it
            raise InputError(f"{path}, line {number}: expected {expected}.\nIt is {line[:120]!r}.")
    if not started:
        raise InputError(f"{path} lists no pairs; a line is like `person.jpg garment.jpg`")


def _rows(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Yield the number, first line and cells of each row that is not blank."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16)
            if start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
                raise InputError(f"pairs file {path} is a spreadsheet; save it as CSV (UTF-8)")
            if b"\0" in start or b"\0" in (data := start + file.read()):
                raise UnicodeError
        data = data.replace("\ufeff".encode(), b"")  # joined files have a BOM each
        quote, separator = _style((data[:8192] + b"\n" + data[-8192:]).decode(errors="ignore"))
        lines = enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8"), 1)
        for number, line in lines:
            later = () if separator == " " or line.lstrip().startswith("# ") else lines
            cells = _cells(line, quote, separator, (text for _, text in later))
            # csv reads two ditto marks, and the rows between them, as one quoted cell.
            if any(
                "\n" in c and separator in c and (c[0] == "\n" or _PHOTO.search(c)) for c in cells
            ):
                raise InputError(
                    f"{path}, line {number}: a {quote} is not closed on this line; remove it"
                )
            if line.replace('""', "").strip(",;| \t\n\xa0") or any(map(_PHOTO.search, cells)):
                yield number, line.strip(), [cell.strip() for cell in cells]
    except OSError as error:
        raise InputError(f"pairs file {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"pairs file {path} is not UTF-8 text; save it as UTF-8") from error
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: too long a cell, or a quote left open") from error


def _cells(line: str, quote: str, separator: str, later: Iterable[str] = ()) -> list[str]:
    if quote == "“":  # some editors curl quotes as they are typed
        line, quote = re.sub("[“”]", '"', line), '"'
    if separator == " ":
        line = re.sub("[\t\xa0]", " ", line).strip()
    row = chain([line], later)
    return next(csv.reader(row, delimiter=separator, quotechar=quote, skipinitialspace=True))


def _style(sample: str) -> tuple[str, str]:
    """Guess the quote and the separator from what most often follows a file's name."""
    lines = [line.strip() for line in sample.splitlines() if not line.startswith("# ")]
    closing = set(re.findall(rf"{_ENDING}(['”])", text := "\n".join(lines)))
    quote = "“" if "”" in closing else "'" if "'" in closing and '"' not in text else '"'

    def fit(separator: str) -> int:
        after_name = rf"{_ENDING}[\"'”]? *" + (r"\s" if separator == " " else f"[{separator}]")
        headers = sum(bool(_columns(_cells(line, quote, separator))) for line in lines[:9])
        return headers + 2 * sum(bool(re.search(after_name, line)) for line in lines)

    return quote, max("\t,;| ", key=fit)


def _names(cells: list[str], columns: list[int], header: list[str]) -> tuple[str, ...] | None:
    row = cells if len(header) > 2 else [cell for cell in cells if cell]
    names = [*(row[at] if at < len(row) else "" for at in columns), ""][:3]
    extra = [cell for cell in row[len(header) or 2 :] if cell]  # data sets add a category
    fits = len(extra) < 2 and not any(map(_PHOTO.search, extra))
    if fits and all(map(_FILE_NAME.fullmatch, (*names[:2], names[2] or names[0]))):
        marks = [cell for at, cell in zip(header, row, strict=False) if _CATEGORY.fullmatch(at)]
        return *names, [*marks, *extra, ""][0]
    # Perhaps it ends in a comment. No cell holds a NUL.
    before, *remark = re.split(r"[\0 ]#(?:[\0 ]|$)", "\0".join(cells), maxsplit=1)
    return _names(before.strip().split("\0"), columns, header) if remark else None


def _columns(cells: list[str]) -> list[int] | None:
    """Find a header's columns for the person, the garment and perhaps the mask."""
    headings = [re.sub(r"\([^()]*\)|[\W_]", "", cell.lower()) for cell in cells]
    claims = (
        ([at for at, text in enumerate(headings) if re.fullmatch(form, text)] for form in forms)
        for forms in _HEADINGS
    )
    person, garment, mask = (next(filter(None, ranked), list[int]()) for ranked in claims)
    return person + garment + mask if len(person) == len(garment) == 1 >= len(mask) else None


def _could_be_a_row(line: str, cells: list[str], is_stem: Callable[[str], bool]) -> bool:
    both_roles = len(cells) == 2 and all(re.search(r, line.lower()) for r in (_PERSON, _GARMENT))
    named = len(cells) > 1 and any(map(is_stem, cells[:2]))
    return both_roles or named or bool(_PHOTO.search(line) or _SHEET_ERROR.match(line))
