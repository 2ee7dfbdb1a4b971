"""The call that gets timed: the bundle's probe, as a batch, with some encodings in hand."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from metafit.errors import AccuracyError, InputError
from metafit.quality import psnr
from metafit.runtime.backend import Tensors
from metafit.runtime.probe import read_probe
from metafit.runtime.tryon import TryOn
from metafit.runtime.values import Encoding, Photo

Reuse = Literal["none", "garment", "person", "both"]


@dataclass(frozen=True)
class Workload:
    model: TryOn
    batch: int
    person: Photo | Encoding
    garment: Photo | Encoding

    @classmethod
    def of(cls, model: TryOn, batch: int, reuse: Reuse) -> Self:
        if batch > model.max_batch:
            raise InputError(
                f"--batch {batch} is over this bundle's limit of {model.max_batch}; "
                f"build it with --max-batch {batch}"
            )
        pixels, _ = read_probe(model.bundle)
        photos = (
            model.prepare_person(pixels["person_pixels"]),
            model.prepare_garment(pixels["garment_pixels"], pixels["mask_pixels"][..., 0]),
        )
        sides = [model.encode([p])[0] if reuse in (p.role, "both") else p for p in photos]
        return cls(model, batch, *sides)

    @property
    def items(self) -> list[Tensors]:
        return [{**self.person.tensors, **self.garment.tensors}] * self.batch

    def __call__(self) -> list[Any]:
        return self.model.batch([(self.person, self.garment)] * self.batch)

    def check(self) -> float:
        """The worst PSNR in the batch, before rounding; an error if the pictures are wrong."""
        expected = read_probe(self.model.bundle)[1]["tryon"]
        results = [item["tryon"] for item in self.model.backend.run(self.items, ["tryon"])]
        score = min(psnr(result, expected) for result in results)
        floor = self.model.bundle.manifest.probe_floor_db
        if score < floor:
            raise AccuracyError(f"the batch is {score:.1f} dB from PyTorch, under {floor:g} dB")
        for picture, result in zip(self(), results, strict=True):
            levels = np.clip((np.moveaxis(result, 0, -1) + 1) * 127.5, 0, 255)
            if np.abs(picture - levels).max() > 1:
                raise AccuracyError("the 8-bit picture is not the network's result")
        return score
