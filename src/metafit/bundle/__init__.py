"""What a bundle is: its folder, its manifest, its networks' signatures, and measures of error."""

from metafit.bundle.folder import MANIFEST_FILE, Bundle
from metafit.bundle.manifest import PROBE_FILE

__all__ = ["MANIFEST_FILE", "PROBE_FILE", "Bundle"]
