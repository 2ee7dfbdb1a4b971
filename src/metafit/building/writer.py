"""Writing a bundle's files."""

import dataclasses
import importlib.metadata
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from metafit import __version__, records
from metafit.building.reference import Arrays
from metafit.bundle import MANIFEST_FILE, PROBE_FILE, Bundle
from metafit.engines.targets import Compiler, compile_stage
from metafit.errors import InputError
from metafit.export.graph import serialise
from metafit.export.stages import STAGES, StageGraph
from metafit.files import sha256, write_atomically
from metafit.manifest import Manifest, Stage

log = logging.getLogger(__name__)

_OWN_FILES = {MANIFEST_FILE, PROBE_FILE, ".DS_Store"} | {
    f"{stage}.{suffix}" for stage in STAGES for suffix in ("onnx", "engine")
}


def check_replaceable(folder: Path) -> None:
    """A build replaces its output whole, so that must be nothing, empty, or just a bundle."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file; a bundle is a folder")
    names = {entry.name for entry in folder.iterdir()}
    manifest = folder / MANIFEST_FILE
    is_bundle = PROBE_FILE in names or (
        manifest.is_file() and b'"checkpoint_sha256"' in manifest.read_bytes()
    )
    if foreign := names - (_OWN_FILES if is_bundle else {".DS_Store"}):
        raise InputError(
            f"{folder} holds {min(foreign)}, which is not part of a bundle and would be lost; "
            "move it, or choose another -o"
        )


def write_bundle(
    folder: Path,
    described: Manifest,
    graphs: Iterable[StageGraph],
    compiler: Compiler | None,
    probe: Arrays,
) -> Bundle:
    """Write the stages and the probe, and `described` completed with them as the manifest."""
    stages = []
    for graph in graphs:
        content, file = serialise(graph.model), f"{graph.name}.onnx"
        if compiler is not None:
            log.info("building the %s engine", graph.name)
            content = compile_stage(compiler, graph.name, content, folder)
            file = f"{graph.name}.engine"
        write_atomically(folder / file, content)
        stages.append(Stage(graph.name, file, graph.inputs, graph.outputs))
    np.savez_compressed(folder / PROBE_FILE, allow_pickle=False, **probe)

    names = [*(stage.file for stage in stages), PROBE_FILE]
    versions = {name: importlib.metadata.version(name) for name in ("torch", "onnx")}
    manifest = dataclasses.replace(
        described,
        stages=tuple(stages),
        files={name: sha256(folder / name) for name in names},
        libraries={"metafit": __version__, **versions, **(compiler.libraries if compiler else {})},
    )
    return write_manifest(folder, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> Bundle:
    write_atomically(folder / MANIFEST_FILE, records.to_json(manifest))
    return Bundle(folder, manifest)
