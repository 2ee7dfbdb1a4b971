"""A file name for each pair's result, and never the same one for two."""

import hashlib
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence

from metafit.batch.pairs import Pair

_LONGEST = 220  # bytes; file systems stop at 255


def result_stems(pairs: Sequence[Pair]) -> list[str]:
    """`<person stem>__<garment stem>`, with a tag from the paths wherever that is not unique.

    All who share a name get a tag, so a name does not depend on the order of the pairs.
    """
    stems = [f"{pair.person.stem}__{pair.garment.stem}" for pair in pairs]
    uses = Counter(map(folded, stems))
    return [
        stem if uses[folded(stem)] == 1 and len(os.fsencode(stem)) <= _LONGEST else _tagged(stem, p)
        for stem, p in zip(stems, pairs, strict=True)
    ]


def folded(name: str) -> str:
    """Equal for names that macOS or Windows takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _tagged(stem: str, pair: Pair) -> str:
    paths = b"\0".join(os.fsencode(path.absolute()) for path in pair if path)
    start = os.fsencode(stem)[:_LONGEST].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(paths).hexdigest()[:12]}"
