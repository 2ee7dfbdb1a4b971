"""The kernels as TensorRT plugins.

To load a bundle's engines from your own code:

    from metafit.plugins.tensorrt import register_plugins

    trt = register_plugins("tensorrt")  # or "tensorrt-rtx"
"""

from metafit.plugins.tensorrt.registration import register_plugins

__all__ = ["register_plugins"]
