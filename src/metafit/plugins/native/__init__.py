"""The plugins in C++, for programs without Python: `trtexec`, Triton or your own."""

from metafit.plugins.native.build import build_native_plugins

__all__ = ["build_native_plugins"]
