"""A bundle's folder, manifest and signatures, and the comparison of its results with PyTorch."""

from metafit.bundle.folder import MANIFEST_FILE, Bundle
from metafit.bundle.manifest import PROBE_FILE

__all__ = ["MANIFEST_FILE", "PROBE_FILE", "Bundle"]
