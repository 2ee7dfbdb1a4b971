"""The names in a pairs file, however it was typed or exported."""

import csv
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from metafit.errors import InputError

logger = logging.getLogger(__name__)

Names = tuple[str, str, str | None]

_FILE_NAME = re.compile(r".\.[a-z][a-z0-9]{1,4}$", re.IGNORECASE)
_HOLDS_A_FILE_NAME = re.compile(r"\w\.[a-z][a-z0-9]{2,3}\b", re.IGNORECASE)
# In order of precedence: "cloth_mask" is a mask and "garment_image" a garment.
_HEADINGS = {
    "mask": re.compile("mask|edge"),
    "garment": re.compile("garment|cloth|shirt|product"),
    "person": re.compile("person|people|model|human"),
}
_OF_A_PICTURE = re.compile("file|path|photo|picture|image|img")
_QUOTED_CELL = r'(?<![^\n\t,;|])(?:"[^"]*")+(?![^\n\t,;|])'
# A line, or several where a spreadsheet has quoted a cell with line breaks in it.
_ROW = re.compile(rf'^(?:# .*|(?:[^"\n]+|{_QUOTED_CELL}|")*)', re.MULTILINE)
_SHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])([\t,;|]|$)")


@dataclass(frozen=True)
class _Columns:
    count: int = 2
    person: int = 0
    garment: int = 1
    mask: int | None = None


def read_names(path: Path) -> Iterator[Names]:
    """Yield each line's person, garment and, if the header has such a column, mask."""
    columns, started, last_title = _Columns(), False, 0
    advice = "more columns need a header that says which are `person` and `garment`"
    for number, line in _rows(_text(path)):
        if _is_comment(line, columns):
            header = _header(line.lstrip("# \t"))
            if header and header.count == 2 and not started:  # as numpy.savetxt writes one
                columns = header
            elif re.match(r"\s*#+[^#\s]", line) and _names(line, columns):
                logger.warning("%s, line %d is a comment; quote a name with a #", path, number)
        elif names := _names(line, columns) or _names(line.partition(" # ")[0], columns):
            if last_title and not started:
                logger.info("%s names no photo up to line %d; passed over", path, last_title)
            started = True
            yield names
        elif (header := _header(line)) and not (started and re.search(r"\d", line)):
            columns = header
            advice = (
                f"by the header in line {number}, they are columns "
                f"{header.person + 1} and {header.garment + 1} of {header.count}"
            )
        elif not started and not _HOLDS_A_FILE_NAME.search(line):
            last_title = number
        else:
            raise InputError(
                f"{path}, line {number}: expected a person's and a garment's file name, "
                f"not {line[:120]!r}.\nQuote names with spaces; {advice}."
            )
    if not started:
        raise InputError(f"{path} lists no pairs; a line is like `person.jpg garment.jpg`")


def _rows(text: str) -> Iterator[tuple[int, str]]:
    """Those that are not blank, each as one line and with the number of its first."""
    number = 1
    for row in _ROW.findall(text):
        if row.strip().strip(",;|\t \"'"):
            yield number, row.replace("\n", " ")
        number += 1 + row.count("\n")


def _is_comment(line: str, columns: _Columns) -> bool:
    """A table's first cell may start with # too: a heading `#`, an order number, or `#N/A`."""
    line = line.lstrip()
    if _SHEET_ERROR.match(line):
        return False
    if re.match(r"#[\t,;|]", line) and (header := _header(line)):
        return header.count == 2
    if 0 not in (columns.person, columns.garment) and re.match(r"#\w", line):
        return not _names(line, columns)
    return line.startswith("#")


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"pairs file {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"pairs file {path} is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"pairs file {path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\ufeff", "")  # files joined with cat have a BOM each


def _readings(line: str) -> Iterator[list[str]]:
    """The line's cells under each separator and style of quoting, the least ambiguous first."""
    for separator in "\t,;| ":
        spaced = re.sub("[\t\u00a0]", " ", line.strip()) if separator == " " else line
        curled = spaced.replace("”", "“")  # some editors curl quotes as they are typed
        for quote, text in (('"', spaced), ("'", spaced), ("“", curled)):
            try:
                reader = csv.reader(
                    [text], delimiter=separator, quotechar=quote, skipinitialspace=True
                )
                yield [cell.strip() for cell in next(reader)]
            except csv.Error:  # a cell far longer than any file name
                return


def _names(line: str, columns: _Columns) -> Names | None:
    for cells in _readings(line):
        if columns.count == 2:
            cells = [cell for cell in cells if cell]
        if any(cells[columns.count :]):
            continue
        cells = [cell.replace("\\", "/") for cell in cells] + [""] * columns.count
        person, garment = cells[columns.person], cells[columns.garment]
        mask = "" if columns.mask is None else cells[columns.mask]
        if _FILE_NAME.search(person) and _FILE_NAME.search(garment):
            return person, garment, mask or None
    return None


def _header(line: str) -> _Columns | None:
    if _HOLDS_A_FILE_NAME.search(line):
        return None
    for cells in _readings(line.lower()):
        named = [cell for cell in cells if cell]
        # Empty cells only align two names, unless the first is one: pandas's index has no name.
        headings = named if len(named) == 2 and cells[0] else cells
        roles = [_role(cell) for cell in headings]
        if len(named) == 2:  # beside "cloth", the data sets call the person "image"
            roles = [
                role or ("person" if re.match(r"(image|img?)(\b|_)", cell) else None)
                for role, cell in zip(roles, headings, strict=True)
            ]
        person, garment, mask = (
            _likeliest(role, headings, roles) for role in ("person", "garment", "mask")
        )
        if len(person) == len(garment) == 1 and len(mask) <= 1:
            return _Columns(len(roles), *person, *garment, *mask)
    return None


def _likeliest(role: str, headings: list[str], roles: list[str | None]) -> list[int]:
    """The columns with the best claim to a role: `garment`, then `product image`, then the rest."""
    claims = {
        column: (heading == role, bool(_OF_A_PICTURE.search(heading)), role in heading)
        for column, heading in enumerate(headings)
        if roles[column] == role
    }
    best = max(claims.values(), default=None)
    return [column for column, claim in claims.items() if claim == best]


def _role(heading: str) -> str | None:
    return next((role for role, words in _HEADINGS.items() if words.search(heading)), None)
