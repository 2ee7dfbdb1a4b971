"""Helpers that tests share."""

import dataclasses
import json
import os

import pytest

from metafit.bundle import Bundle
from metafit.bundle.folder import write_manifest
from metafit.bundle.manifest import BundledNetwork, Manifest
from metafit.files import sha256


def edit_manifest(folder, change=lambda manifest: None):
    """As if it had been built so: the hashes of its files and its own are made to fit."""
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"] = {name: sha256(folder / name) for name in manifest["files"]}
    change(manifest)
    write_manifest(folder, manifest)


def lacking(what):
    """Skip for want of a tool. CI installs every tool, so there it is a failure."""
    if os.environ.get("METAFIT_REQUIRE_TOOLS"):
        pytest.fail(f"needs {what}, which CI must install")
    pytest.skip(f"needs {what}", allow_module_level=True)


def record(kind, **fields):
    """With those of `fields` that it has, and None for the rest."""
    return kind(**{name: fields.get(name) for name in kind.__dataclass_fields__})


def bundle_of(folder, **fields):
    """In memory, of one network; a field goes to the manifest or to the network."""
    networks = {"only": record(BundledNetwork, **fields)}
    return Bundle(folder, record(Manifest, networks=networks, **fields), "only")


def changed(bundle, **fields):
    """Likewise, a changed copy."""
    own = {name: fields.pop(name) for name in BundledNetwork.__dataclass_fields__.keys() & fields}
    return bundle.with_network(dataclasses.replace(bundle.network, **own), **fields)
