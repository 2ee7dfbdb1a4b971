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
from metafit.manifest import FORMAT_VERSION, Manifest

MANIFEST_FILE = "manifest.json"
PROBE_FILE = "probe.npz"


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
    if not (folder / MANIFEST_FILE).is_file():
        fault = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        raise BundleError(
            f"{folder} is not a bundle: {fault}.\n"
            f"Make one with: metafit-export build CHECKPOINT -o BUNDLE"
        )
    command = "metafit-export build CHECKPOINT -o BUNDLE"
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
        return records.from_json(Manifest, content)
    except ValueError as error:
        raise _unusable(folder, f"{MANIFEST_FILE} is damaged ({error})", command) from error


def _unusable(folder: Path, reason: str, command: str) -> BundleError:
    # The bundle may have been moved since it was built.
    command = f"{command.rpartition(' -o ')[0]} -o {shlex.quote(str(folder))}"
    return BundleError(f"cannot use the bundle {folder}: {reason}.\nRebuild it with: {command}")
