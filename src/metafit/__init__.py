"""Virtual try-on, deployed: `TryOn.load("bundle")("me.jpg", "shirt.jpg")`."""

import importlib
import os
from typing import TYPE_CHECKING

from metafit.errors import MetafitError

if TYPE_CHECKING:
    from metafit.images import garment_mask
    from metafit.images.encode import picture_bytes, save_picture
    from metafit.pipelines.annotators import BodyParser, JointFinder
    from metafit.pipelines.outfits.figures import Annotated
    from metafit.pipelines.tryon import EncodingCache, TryOn

__all__ = [
    "Annotated",
    "BodyParser",
    "EncodingCache",
    "JointFinder",
    "MetafitError",
    "TryOn",
    "garment_mask",
    "picture_bytes",
    "save_picture",
]
__version__ = "0.3.0.dev0"

# ONNX Runtime reports usage to Microsoft unless it finds this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `--help` does not wait for NumPy.
_HOMES = {
    "Annotated": "pipelines.outfits.figures",
    "BodyParser": "pipelines.annotators",
    "JointFinder": "pipelines.annotators",
    "EncodingCache": "pipelines.tryon",
    "TryOn": "pipelines.tryon",
    "garment_mask": "images",
    "picture_bytes": "images.encode",
    "save_picture": "images.encode",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'metafit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"metafit.{_HOMES[name]}"), name)
