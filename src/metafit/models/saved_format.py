"""The record that `save_checkpoint` stores in a safetensors file's metadata."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from metafit.bundle.signature import Corners, OldClothes, Size
from metafit.errors import CheckpointError
from metafit.files import from_json

FORMAT_VERSION = 1
METADATA_KEY = "metafit"
GENERATOR = "<generator>"
"""Stands for an argument that was one of metafit's generators, whose tensors tell its widths."""


@dataclass(frozen=True)
class Saved:
    """What a network's tensors do not tell. Its names of classes are never imported."""

    format_version: int
    architecture: str
    corners: Corners
    size: Size
    size_is: Literal["usual", "known", "fixed"]
    old_clothes: OldClothes
    own_class: str | None
    """MODULE:CLASS, unless it is one of metafit's architectures."""
    arguments: dict[str, str | None]
    """That class's arguments by position or name, as Python literals; None if one is no literal."""
    own_layers: dict[str, str]
    """The class name of each layer that the architecture has not, or has of another class."""
    tensors_sha256: str


def tensors_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Hash the tensors as they are stored, since safetensors has no checksums."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_saved(
    path: Path, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> Saved | None:
    """Parse and check a file's record. Returns None if `save_checkpoint` did not write the file."""
    if METADATA_KEY not in metadata:
        return None
    fields = json.loads(metadata[METADATA_KEY])
    if (version := fields["format_version"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has checkpoint format {version}, and this metafit reads formats up to "
            f"{FORMAT_VERSION}; upgrade metafit"
        )
    saved = from_json(Saved, fields)
    if saved.tensors_sha256 != tensors_sha256(tensors):
        raise CheckpointError(f"{path} is damaged: its tensors are not those that were saved")
    return saved
