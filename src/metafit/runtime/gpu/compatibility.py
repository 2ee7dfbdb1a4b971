"""Whether a bundle's engines may run on this GPU, with this driver and this TensorRT."""

import re
import shlex

from metafit.bundle import Bundle
from metafit.errors import BundleError
from metafit.extras import tensorrt_cuda, tensorrt_package
from metafit.plugins.driver import Device, check_driver, open_device
from metafit.plugins.tensorrt import library, register_plugins


def prepare_for_engines(bundle: Bundle, device: int) -> Device:
    """Load the bundle's TensorRT with our plugins, and return the GPU if the engines suit it."""
    is_rtx = bundle.manifest.backend == "tensorrt-rtx"
    name: library.LibraryName = "tensorrt-rtx" if is_rtx else "tensorrt"
    check_driver(name, tensorrt_cuda(name))
    gpu = open_device(device)
    version = register_plugins(name).__version__
    _check_gpu(bundle, gpu, is_rtx)  # First: no other version would mend that.
    if (built_with := bundle.manifest.libraries.get(name)) != version:
        # With .*, pip may take a post-release, which holds the same library.
        pin = shlex.quote(f"{tensorrt_package(name)}=={built_with}.*")
        raise bundle.unusable(
            f"it was built with {name} {built_with}, and this is {version} "
            f"(for that version: pip install {pin})"
        )
    return gpu


def _check_gpu(bundle: Bundle, gpu: Device, is_rtx: bool) -> None:
    built_for = bundle.manifest.gpu or ""
    sms, _, model = built_for.removesuffix(")").partition(" (")
    mismatch = f"it is for {built_for}, and this GPU is sm_{gpu.sm} ({gpu.name})"
    if f"sm_{gpu.sm}" not in re.findall(r"sm_\d+", sms):
        if is_rtx and gpu.sm not in library.rtx_sms():
            raise BundleError(
                f"cannot use the bundle {bundle.folder}: {mismatch}.\n"
                f"TensorRT-RTX is not made for this GPU; {library.instead_of_rtx()}"
            )
        raise bundle.unusable(mismatch)
    # TensorRT itself only warns. TensorRT-RTX compiles its kernels for the GPU that loads them.
    if not is_rtx and model != gpu.name:
        raise bundle.unusable(f"{mismatch}; on another model of GPU, an engine may deadlock")
