"""A bundle on disk: a manifest and, for each network, its stages and its probe."""

import dataclasses
import hashlib
import json
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, Self

from metafit.bundle.manifest import FORMAT_VERSION, PROBE_FILE, BundledNetwork, Manifest
from metafit.errors import BundleError
from metafit.files import from_json, sha256, to_json, write_atomically
from metafit.machine import usable_cores

MANIFEST_FILE = "manifest.json"
NOTICE_FILE = "NOTICE.txt"

_OWN_HASH = "manifest_sha256"


@dataclass(frozen=True)
class Bundle:
    """A bundle's folder and manifest, with one of its networks selected."""

    folder: Path
    manifest: Manifest
    job: str
    """The job of the network that `network` gives; by default, the main one's."""

    @classmethod
    def described(cls, path: str | PathLike[str]) -> Self:
        """Read the manifest alone, which is quick, and check no other file."""
        manifest = _read_manifest(Path(path))
        return cls(Path(path), manifest, next(iter(manifest.networks)))

    @classmethod
    def open(cls, path: str | PathLike[str]) -> Self:
        """Read the manifest and check every file's hash. Raises BundleError for any damage."""
        bundle = cls.described(path)
        hashes = bundle.manifest.files
        for network in bundle.manifest.networks.values():
            for name in (network.probe, *(stage.file for stage in network.stages), *hashes):
                if name not in hashes or Path(name).name != name:
                    raise bundle.unusable(f"its manifest is damaged at the entry for {name}")
        probes = {network.probe for network in bundle.manifest.networks.values()}
        for name in hashes:
            if name.endswith(PROBE_FILE) and name not in probes:
                raise bundle.unusable(f"the network of {name} was removed from its manifest")
            if not (bundle.folder / name).is_file():
                raise bundle.unusable(f"{name} is missing")
        with ThreadPoolExecutor(min(4, usable_cores())) as pool:
            found = pool.map(sha256, (bundle.folder / name for name in hashes))
        for (name, expected), digest in zip(hashes.items(), found, strict=True):
            if digest != expected:
                raise bundle.unusable(f"{name} is damaged (its hash is not the manifest's)")
        return bundle

    @property
    def network(self) -> BundledNetwork:
        return self.manifest.networks[self.job]

    def for_job(self, job: str) -> Self:
        """Return the same bundle, with that job's network as its `network`."""
        if job not in self.manifest.networks:
            held = " and ".join(network.architecture for network in self.manifest.networks.values())
            raise BundleError(f"{self.folder} has no {job} network; it holds {held}")
        return dataclasses.replace(self, job=job)

    def with_network(self, network: BundledNetwork, **fields: Any) -> Self:
        """Return a copy in memory, with another `network` and other manifest `fields`."""
        networks = self.manifest.networks | {self.job: network}
        manifest = dataclasses.replace(self.manifest, networks=networks, **fields)
        return dataclasses.replace(self, manifest=manifest)

    @property
    def fingerprint(self) -> str:
        """A hash of the bundle's files, which decide its results."""
        return hashlib.sha256(json.dumps(self.manifest.files, sort_keys=True).encode()).hexdigest()

    def unusable(self, reason: str) -> BundleError:
        """Make the error that refuses this bundle, with the command that rebuilds it."""
        return _unusable(self.folder, reason, self.manifest.rebuild_command)


def assemble(folder: Path, parts: Sequence[Bundle]) -> Manifest:
    """Write the manifest of a bundle that holds each part's network. Their files are in place."""
    manifest = dataclasses.replace(
        parts[0].manifest,
        files={name: digest for part in parts for name, digest in part.manifest.files.items()},
        networks={part.job: part.network for part in parts},
    )
    write_manifest(folder, manifest)
    return manifest


def write_manifest(folder: Path, content: Manifest | dict[str, Any]) -> None:
    """Write a manifest with a hash of its own content, by which a later edit shows."""
    parsed = json.loads(to_json(content))
    write_atomically(folder / MANIFEST_FILE, to_json(parsed | {_OWN_HASH: _content_hash(parsed)}))


def _content_hash(parsed: dict[str, Any]) -> str:
    """Hash the values and their order, so that other spacing or line endings change nothing."""
    content = {key: value for key, value in parsed.items() if key != _OWN_HASH}
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _read_manifest(folder: Path) -> Manifest:
    command = "metafit-export build CHECKPOINT -o BUNDLE"
    if not (folder / MANIFEST_FILE).is_file():
        fault = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        if folder.is_file():
            fault = f"it is a file, and a bundle is a folder with a {MANIFEST_FILE}"
        raise BundleError(f"{folder} is not a bundle: {fault}.\nMake one with: {command}")
    try:
        content = from_json(dict[str, Any], json.loads((folder / MANIFEST_FILE).read_bytes()))
        command = str(content.get("rebuild_command", command))
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            reason = (
                f"its format is {version}, and this metafit reads up to {FORMAT_VERSION}, "
                "so upgrade metafit or rebuild"
            )
            raise _unusable(folder, reason, command)
        is_hashed = version not in (1, 2) or _OWN_HASH in content
        if is_hashed and content.get(_OWN_HASH) != _content_hash(content):
            raise ValueError("it was changed after the build")
        manifest = from_json(Manifest, _from_format_1(content) if version == 1 else content)
        if not manifest.networks:
            raise ValueError("it lists no network")
        for network in manifest.networks.values():
            network.check_wiring()
    except ValueError as error:
        raise _unusable(folder, f"{MANIFEST_FILE} is damaged ({error})", command) from error
    return manifest


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    """Convert a manifest of format 1, which held one PF-AFN with its fields at the top."""
    size = old.get("size")
    maps = {"flow": "flow", "warped_garment": "map", "warped_mask": "mask", "blend_mask": "map"}
    signature = {
        "inputs": [
            *({"name": photo, "photo": photo, "size": size} for photo in ("person", "garment")),
            {"name": "mask", "photo": "garment", "size": size, "kind": "mask"},
        ],
        "outputs": [
            {"name": "tryon", "kind": "picture", "pixels": "picture"},
            *({"name": name, "kind": kind} for name, kind in maps.items()),
        ],
        "cuts": [
            *({"stage": photo, "photo": photo} for photo in ("person", "garment")),
            {"stage": "warp", "makes": ["flow", "warped_garment", "warped_mask"]},
            {"stage": "generate"},
        ],
    }
    added = {"signature": signature, "probe": PROBE_FILE, "probe_floor": old.get("probe_floor_db")}
    return old | {"networks": {"tryon": {"corners": "aligned"} | old | added}}


def _unusable(folder: Path, reason: str, command: str) -> BundleError:
    words = ["metafit-export", "build", "CHECKPOINT"]
    with suppress(ValueError):  # The command may be the very part that is damaged.
        words = list(takewhile("-o".__ne__, shlex.split(command))) or words
    rebuild = shlex.join([*words, "-o", str(folder)])  # It may have moved since it was built.
    return BundleError(f"cannot use the bundle {folder}: {reason}.\nRebuild it with: {rebuild}")
