"""`TryOn`: a person's photo and a garment's in, a picture out."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

from PIL import Image

from metafit.backends import BackendName
from metafit.bundle import Bundle
from metafit.bundle.signature import OldClothes
from metafit.errors import BundleError, InputError, naming
from metafit.images import Fit, ImageSource
from metafit.images.decode import Pixels
from metafit.images.resizing import within
from metafit.pipelines.model import Item, Model
from metafit.pipelines.outfits.figures import Annotated
from metafit.pipelines.protocol import Prepared
from metafit.pipelines.settings import DEFAULT_MAX_SIDE, Mode, Settings
from metafit.pipelines.streams.stream import Stream
from metafit.pipelines.table import dresses
from metafit.pipelines.tops.pipeline import TopPipeline
from metafit.runtime.backend import CudaArray, Tensors, on_gpu
from metafit.runtime.encodings import DEFAULT_CACHE_BYTES

Photo = ImageSource | CudaArray | Annotated
"""A path, a file's bytes, an open binary file, a PIL image, or a uint8 array on any device."""
AnyPhoto = Photo | Prepared[Any]


class TryOn(Model):
    """A loaded bundle that dresses a person in a garment. Make one with `TryOn.load`.

    Threads may share it. It keeps the encodings of its latest pair, so the same person in another
    garment skips the person's encoder. Set `encodings.max_bytes` to keep more.
    """

    @classmethod
    def load(
        cls,
        bundle: str | PathLike[str],
        *,
        backend: BackendName | None = None,
        device: int = 0,
        threads: int | None = None,
        fit: Fit = "auto",
        max_side: int = DEFAULT_MAX_SIDE,
        mode: Mode | None = None,
        annotations: str | PathLike[str] | None = None,
        old_clothes: OldClothes | None = None,
    ) -> Self:
        """Open a bundle's folder, and check on this machine that it gives PyTorch's answers.

        `backend` defaults to the one that it was built for, and `device` is a GPU's index.
        `fit="auto"` finds the person and returns their own photo; "pad", "crop" and "stretch"
        return the network's small picture. No result is longer than `max_side` pixels. `mode` and
        `annotations`, a folder of joints and labels, are for PASTA-GAN++. `old_clothes="keep"` lays
        the top over what the person wears, and "remove" paints that away; the bundle has a default.
        """
        folder = None if annotations is None else Path(annotations)
        settings = Settings(fit, max_side, mode, folder, old_clothes)
        return cls.open(Bundle.open(bundle), settings, backend, device, threads)

    @classmethod
    def check_kind(cls, bundle: Bundle) -> None:
        if not dresses(bundle):
            raise BundleError(
                f"{bundle.folder} holds {bundle.network.architecture}, which takes no garment; "
                "give metafit-run just --person, or load it with JointFinder or BodyParser"
            )

    def __call__(
        self,
        person: AnyPhoto,
        garment: AnyPhoto,
        mask: Photo | None = None,
        *,
        mode: Mode | None = None,
    ) -> Image.Image:
        """Dress the person in the garment, and return the picture.

        A photo is a path, a file's bytes, an open binary file, a PIL image or a uint8 array, or
        what a `prepare_` or `encode_` method made of one. Without a `mask`, the garment's is found.
        Raises InputError, with a `code`, if a photo cannot be used.
        """
        [finish] = self.start([self._item(person, garment, mask, mode)])
        return Image.fromarray(finish())

    def batch(
        self,
        pairs: Iterable[tuple[AnyPhoto, AnyPhoto] | tuple[AnyPhoto, AnyPhoto, Photo | None]],
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """Dress many `(person, garment)` or `(person, garment, mask)` pairs, `max_batch` at a time.

        Returns H × W × 3 uint8 arrays: NumPy's, or with `on_device` the GPU's own.
        """
        items = (self._numbered_item(number, pair) for number, pair in enumerate(pairs))
        pictures: list[Any] = []

        def dressed(first: int, chunk: list[Item]) -> list[Any]:
            finishers = enumerate(self.start(chunk, on_device=on_device), first)
            return [naming(f"pairs[{number}]")(finish)() for number, finish in finishers]

        # Photos are read on this thread, since the caller's iterator may close or reuse them.
        with ThreadPoolExecutor(self.concurrency) as lanes:
            while group := list(islice(items, self.max_batch * self.concurrency)):
                starts = range(0, len(group), self.max_batch)
                chunks = [group[at : at + self.max_batch] for at in starts]
                arrays = (x for item in group for photo in item for x in photo.tensors.values())
                stays = len(chunks) == 1 or on_device or any(map(on_gpu, arrays))
                firsts = [len(pictures) + at for at in starts]
                for made in (map if stays else lanes.map)(dressed, firsts, chunks):
                    pictures += made
        return pictures

    def trace(
        self,
        person: AnyPhoto,
        garment: AnyPhoto,
        mask: Photo | None = None,
        *,
        mode: Mode | None = None,
    ) -> Any:
        """Dress the person, and return the picture with every intermediate result.

        The result is a `Trace` or, from PASTA-GAN++, an `OutfitTrace`.
        """
        photos = self._item(person, garment, mask, mode)
        feeds = self._feeds(photos)
        [outputs] = self.session.run([feeds], self.session.signature.results)
        made = {name: x for feed in feeds for name, x in feed.tensors.items()} | {**outputs}
        return self.pipeline.trace(photos, made, self._finish(photos, outputs))

    def stream(self, garment: AnyPhoto, mask: Photo | None = None) -> Stream:
        """Start dressing one person in the frames of a video or a camera.

        Use it as `with model.stream(garment) as dress: pixels = dress(frame, seconds)`.
        Raises BundleError if the bundle changes whole outfits, or cannot find a person.
        """
        stream = Stream(self, lambda *given: self.encode([self._garment(*given)])[0])
        stream.change(garment, mask)
        return stream

    @property
    def can_stream(self) -> bool:
        """Whether `stream` works: it needs a network for tops, the pose networks and fit="auto"."""
        return isinstance(self.pipeline, TopPipeline) and self.pipeline.finder is not None

    def prepare_person(self, person: Photo) -> Prepared[Any]:
        """Decode a person's photo and frame them, for use with any number of garments."""
        return self.prepare("person", person)

    def prepare_garment(
        self, garment: Photo, mask: Photo | None = None, *, mode: Mode | None = None
    ) -> Prepared[Any]:
        """Decode a garment's photo and find its mask. The result keeps this mask and mode."""
        return self.prepare("garment", garment, mask, mode=mode)

    def encode_person(self, person: Photo) -> Prepared[Any]:
        """Prepare a person's photo and run its encoder. The result works with this model only."""
        return self.encode([self.prepare_person(person)])[0]

    def encode_garment(
        self, garment: Photo, mask: Photo | None = None, *, mode: Mode | None = None
    ) -> Prepared[Any]:
        """Prepare a garment's photo and run its encoder. The result works with this model only."""
        return self.encode([self.prepare_garment(garment, mask, mode=mode)])[0]

    def encode(self, photos: Iterable[Prepared[Any]]) -> list[Prepared[Any]]:
        """Run the encoders of prepared photos, in batches."""
        for photo in (photos := list(photos)):
            if not isinstance(photo, Prepared):
                raise InputError("encode takes photos from prepare_person or prepare_garment")
            self._check(photo, photo.role)
        return self.session.encode(photos)

    def before(self, person: Prepared[Any]) -> Pixels:
        """Give a prepared person's photo at the size of its results, with nothing changed."""
        return within(self.pipeline.before(person), self.settings.max_side)

    def _finish(self, photos: Item, made: Tensors) -> Any:
        picture = super()._finish(photos, made)
        if not on_gpu(picture):
            return within(picture, self.settings.max_side)
        if max(self.size) > self.settings.max_side:
            raise InputError("a picture is shrunk to max_side on the host; leave on_device out")
        return picture

    def _numbered_item(self, number: int, pair: Any) -> Item:
        with naming(f"pairs[{number}]"):
            listed = isinstance(pair, Iterable) and not isinstance(pair, str | bytes)
            parts = tuple(pair) if listed else ()
            if len(parts) not in (2, 3):
                raise InputError("expected (person, garment) or (person, garment, mask)")
            return self._item(*parts)

    def _item(
        self,
        person: AnyPhoto,
        garment: AnyPhoto,
        mask: Photo | None = None,
        mode: Mode | None = None,
    ) -> Item:
        if not isinstance(person, Prepared):
            person = self.prepare_person(person)
        return person, self._garment(garment, mask, mode)

    def _garment(
        self, garment: AnyPhoto, mask: Photo | None, mode: Mode | None = None
    ) -> Prepared[Any]:
        if not isinstance(garment, Prepared):
            return self.prepare_garment(garment, mask, mode=mode)
        if extra := "mode" if mode else "mask" if mask is not None else None:
            raise InputError(
                f"this garment already has its {extra}; give the {extra} with the photo"
            )
        return garment


class EncodingCache:
    """Gives a model room for `max_bytes` of encodings; the least recently used are dropped."""

    def __init__(self, model: TryOn, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._model, model.encodings.max_bytes = model, max_bytes

    def batch(self, pairs: Iterable[Any], *, on_device: bool = False) -> list[Any]:
        """Dress many pairs, as `TryOn.batch` does."""
        return self._model.batch(pairs, on_device=on_device)

    def trace(self, person: AnyPhoto, garment: AnyPhoto, *args: Any, **options: Any) -> Any:
        """Dress one pair and return its intermediate results, as `TryOn.trace` does."""
        return self._model.trace(person, garment, *args, **options)

    def encode(self, photos: Iterable[Prepared[Any]]) -> list[Prepared[Any]]:
        """Run the encoders of prepared photos, as `TryOn.encode` does."""
        return self._model.encode(photos)
