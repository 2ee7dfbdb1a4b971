"""Running a bundle on the bytes of photos' files, for Triton's Python back end."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from metafit.bundle import Bundle
from metafit.images.decode import Pixels
from metafit.images.encode import format_named, picture_bytes
from metafit.pipelines.model import Model
from metafit.pipelines.photo_cache import PhotoCache
from metafit.pipelines.settings import Settings
from metafit.pipelines.table import dresses
from metafit.pipelines.tryon import TryOn
from metafit.runtime.encodings import DEFAULT_CACHE_BYTES

_PHOTO_BYTES = 75_000_000  # for people, and again for garments


class PhotoServer:
    """Keeps recent garments for reuse, and people for no longer than `keep_seconds`."""

    def __init__(
        self,
        folder: Path,
        device: int,
        settings: Settings,
        keep_seconds: float,
        threads: int | None = None,
    ) -> None:
        bundle = Bundle.open(folder)
        self.model = (TryOn if dresses(bundle) else Model).open(
            bundle, settings, None, device, threads
        )
        self.model.encodings.max_bytes = DEFAULT_CACHE_BYTES
        self._people = PhotoCache(self.model, _PHOTO_BYTES, keep_seconds)
        self._garments = PhotoCache(self.model, _PHOTO_BYTES)

    def __call__(self, files: Mapping[str, bytes]) -> Pixels:
        """Answer `files`: each photo by its role, and perhaps the garment's "mask" and a "mode".

        With a "format", the answer is the bytes of the picture's file.
        """
        named = files.get("format")
        image_format = None if named is None else format_named(named.decode(errors="replace"))
        role, *others = self.model.session.signature.photos
        mode = files.get("mode", b"").decode(errors="replace") or None
        mask = [files["mask"]] if "mask" in files else []
        garments = [self._garments.prepared(each, [files[each], *mask], mode) for each in others]
        person = self._people.prepared(role, [files[role]])
        try:
            [finish] = self.model.start([[person, *garments]])
        finally:
            if person not in self._people.values():  # It has lapsed, or was too large to keep.
                self.model.forget(person)
        if image_format:
            return np.frombuffer(bytearray(picture_bytes(finish(), image_format)), np.uint8)
        return self.model.pipeline.served(finish())
