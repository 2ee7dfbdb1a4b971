"""Sorting and searching garments' names as a shopper expects."""

import re
import unicodedata
from collections.abc import Callable

_ACCENTS = re.compile("[\u0300-\u036f]")
_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_WORD = re.compile(r"[^\W_]+")


def sort_key(name: str) -> tuple[str, str]:
    """Order names whatever their case and accents, with "top 2" before "top 10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), _plain(name)), name


def words_of(name: str) -> str:
    """Reduce a name to lower-case words without accents, with a space between them."""
    return " ".join(_WORD.findall(_plain(name)))


def searcher(search: str) -> Callable[[str], bool]:
    """Make a test of whether a result of `words_of` has every word of `search`.

    A word may also span several from the start of one, so "tshirt" finds "T-shirt".
    """
    patterns = [re.compile(rf"{word}|\b{' ?'.join(word)}") for word in words_of(search).split()]
    return lambda words: all(pattern.search(words) for pattern in patterns)


def _plain(name: str) -> str:
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", name).casefold()).translate(_LETTERS)
