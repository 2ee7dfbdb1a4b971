"""A bundle on disk: a manifest, one file for each stage, and a probe with PyTorch's answer."""

import hashlib
import json
import shlex
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

from metafit import records
from metafit.errors import BundleError
from metafit.files import sha256
from metafit.manifest import FORMAT_VERSION, Manifest, TensorSpec

MANIFEST_FILE = "manifest.json"
PROBE_FILE = "probe.npz"

_STAGES = ("person", "garment", "warp", "generate")
_PIXELS = {"person_pixels": 3, "garment_pixels": 3, "mask_pixels": 1}  # and their channels
_RESULTS = ("flow", "warped_garment", "warped_mask", "tryon", "blend_mask", "picture")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Read the manifest and hold every file to its hash."""
        bundle = cls(Path(path), _read_manifest(Path(path)))
        hashes = bundle.manifest.files
        for name in (PROBE_FILE, *(stage.file for stage in bundle.manifest.stages), *hashes):
            if name not in hashes or Path(name).name != name:
                raise bundle.unusable(f"its manifest is damaged at the entry for {name}")
        for name, expected in hashes.items():
            if not (bundle.folder / name).is_file():
                raise bundle.unusable(f"{name} is missing")
            if sha256(bundle.folder / name) != expected:
                raise bundle.unusable(f"{name} is damaged (its hash is not the manifest's)")
        return bundle

    @property
    def fingerprint(self) -> str:
        """Changes whenever the bundle's files do."""
        return hashlib.sha256(json.dumps(self.manifest.files, sort_keys=True).encode()).hexdigest()

    def unusable(self, reason: str) -> BundleError:
        return _unusable(self.folder, reason, self.manifest.rebuild_command)


def _read_manifest(folder: Path) -> Manifest:
    command = "metafit-export build CHECKPOINT -o BUNDLE"
    if not (folder / MANIFEST_FILE).is_file():
        fault = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        if folder.is_file():
            fault = f"it is a file, and a bundle is a folder with a {MANIFEST_FILE}"
        raise BundleError(f"{folder} is not a bundle: {fault}.\nMake one with: {command}")
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        if isinstance(content, dict):
            command = str(content.get("rebuild_command", command))
            version = content.get("format_version")
            if isinstance(version, int) and version > FORMAT_VERSION:
                reason = (
                    f"its format is {version}, and this metafit reads up to {FORMAT_VERSION}, "
                    "so upgrade metafit or rebuild"
                )
                raise _unusable(folder, reason, command)
        manifest = records.from_json(Manifest, content)
        _check_wiring(manifest)
    except ValueError as error:
        raise _unusable(folder, f"{MANIFEST_FILE} is damaged ({error})", command) from error
    return manifest


def _check_wiring(manifest: Manifest) -> None:
    """No hash covers the manifest, so it has to agree with itself."""
    if manifest.max_batch < 1:
        raise ValueError("max_batch is under 1")
    if tuple(stage.name for stage in manifest.stages) != _STAGES:
        raise ValueError(f"its stages are not {', '.join(_STAGES)}")
    known = {TensorSpec(name, "uint8", (*manifest.size, n)) for name, n in _PIXELS.items()}
    for stage in manifest.stages:
        for spec in set(stage.inputs) - known:
            raise ValueError(f"nothing makes {spec.name} as stage {stage.name} reads it")
        known.update(stage.outputs)
    manifest.plan(_PIXELS, _RESULTS)


def _unusable(folder: Path, reason: str, command: str) -> BundleError:
    # The bundle may have been moved since it was built.
    command = f"{command.rpartition(' -o ')[0]} -o {shlex.quote(str(folder))}"
    return BundleError(f"cannot use the bundle {folder}: {reason}.\nRebuild it with: {command}")
