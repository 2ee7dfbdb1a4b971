"""Helpers that tests share."""

import dataclasses
import os

import pytest

from metafit.bundle import Bundle
from metafit.bundle.manifest import BundledNetwork, Manifest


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
