"""Whether a bundle's engines may run on this GPU, with this driver and this TensorRT."""

import re

from metafit.bundle import Bundle
from metafit.plugins.driver import Device, open_device
from metafit.plugins.tensorrt import library, register_plugins


def prepare_for_engines(bundle: Bundle, device: int) -> Device:
    """Load the bundle's TensorRT with our plugins, and return the GPU if the engines suit it."""
    manifest = bundle.manifest
    name: library.LibraryName = "tensorrt" if manifest.backend == "tensorrt" else "tensorrt-rtx"
    version = register_plugins(name).__version__
    gpu = open_device(device)
    if (built_with := manifest.libraries.get(name)) != version:
        raise bundle.unusable(f"it was built with {name} {built_with}, and this is {version}")
    sms, _, model = (manifest.gpu or "").removesuffix(")").partition(" (")
    mismatch = f"it is for {manifest.gpu}, and this GPU is sm_{gpu.sm} ({gpu.name})"
    if f"sm_{gpu.sm}" not in re.findall(r"sm_\d+", sms):
        raise bundle.unusable(mismatch)
    # TensorRT itself only warns. TensorRT-RTX compiles its kernels for the GPU that loads them.
    if name == "tensorrt" and model != gpu.name:
        raise bundle.unusable(f"{mismatch}; on another model of GPU, an engine may deadlock")
    return gpu
