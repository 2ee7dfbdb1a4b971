"""TensorRT's runtime, faked over the fake driver: an "engine" is ONNX, computed on the CPU.

Each object has only the attributes of the real class, and holds the calls to TensorRT's rules.
"""

from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import onnxruntime


def install(trt, driver, monkeypatch, channels_last=()):
    """Returns the runtimes that get made. `channels_last` names the tensors in format HWC8."""
    runtimes, real_class = [], trt.Runtime

    def make_runtime(logger):
        runtime = Mock(spec_set=real_class, engine_host_code_allowed=False)
        runtime.get_plugin_registry.return_value = Mock(spec_set=trt.IPluginRegistry)

        def deserialize(content):
            if not content.startswith(b"\x08"):
                logger.log(trt.ILogger.Severity.ERROR, content.decode())
                return None
            runtime.deserialize_cuda_engine.engine = Engine(trt, driver, content, channels_last)
            return Only(trt.ICudaEngine, runtime.deserialize_cuda_engine.engine)

        runtime.deserialize_cuda_engine.side_effect = deserialize
        runtimes.append(runtime)
        return runtime

    monkeypatch.setattr(trt, "Runtime", make_runtime)
    monkeypatch.setattr("metafit.runtime.gpu.tensorrt.launcher", Mock())
    return runtimes


class Only:
    """`fake`, as far as `real_class` has the same names."""

    def __init__(self, real_class, fake):
        self._real_class, self._fake = real_class, fake

    def __getattr__(self, name):
        getattr(self._real_class, name)
        return getattr(self._fake, name)


class Engine:
    device_memory_size_v2 = 4096

    def __init__(self, trt, driver, content, channels_last):
        self.trt, self.driver, self.channels_last = trt, driver, channels_last
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(content, options)
        self.inputs = [tensor.name for tensor in self.session.get_inputs()]
        self.tensors = {t.name: t for t in self.session.get_inputs() + self.session.get_outputs()}
        self.num_io_tensors = len(self.tensors)
        self.contexts = []
        self.kernels = Mock(spec_set=trt.IRuntimeCache)
        self.kernels.serialize.return_value = b"compiled kernels"
        self.config = Mock(spec_set=trt.IRuntimeConfig)
        self.config.create_runtime_cache.return_value = self.kernels

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_dtype(self, name):
        dtype = self.tensors[name].type.removeprefix("tensor(").removesuffix(")")
        return getattr(self.trt, "float32" if dtype == "float" else dtype)

    def get_tensor_format(self, name):
        return getattr(self.trt.TensorFormat, "HWC8" if name in self.channels_last else "LINEAR")

    def create_runtime_config(self):
        return self.config

    def create_execution_context(self, settings):
        if settings is self.config:
            [settings] = self.config.set_execution_context_allocation_strategy.call_args.args
        assert settings == self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self.contexts.append(Context(self))
        return Only(self.trt.IExecutionContext, self.contexts[-1])


class Context:
    def __init__(self, engine):
        self.engine, self.addresses = engine, {}
        self.state = SimpleNamespace(profile=0, batch=None, scratch=None, runs=0)

    def set_optimization_profile_async(self, index, stream):
        assert self.state.batch is None, "the profile comes before the shapes"
        self.state.profile = index

    def set_input_shape(self, name, shape):
        assert not self.state.runs, "a graph may have captured this context"
        self.state.batch = shape[0]
        return shape == self.get_tensor_shape(name) and (shape[0] == 1 or self.state.profile == 1)

    def get_tensor_shape(self, name):
        item = self.engine.tensors[name].shape[1:]
        return (
            self.state.batch,
            *(np.roll(item, 1) if name in self.engine.channels_last else item),
        )

    def set_device_memory(self, pointer, size):
        assert size >= self.engine.device_memory_size_v2
        self.state.scratch = self.engine.driver.view(pointer, size, np.uint8)

    def set_tensor_address(self, name, pointer):
        self.addresses[name] = pointer
        return name in self.engine.tensors

    def execute_async_v3(self, stream):
        assert self.state.scratch is not None
        self.state.runs += 1
        self.engine.driver.enqueue(stream, self._compute)
        return True

    def _compute(self):
        engine, arrays = self.engine, {}
        for name, tensor in engine.tensors.items():
            dtype = engine.trt.nptype(engine.get_tensor_dtype(name))
            shape = (self.state.batch, *tensor.shape[1:])
            arrays[name] = engine.driver.view(self.addresses[name], shape, dtype)
        outputs = [name for name in arrays if name not in engine.inputs]
        results = engine.session.run(outputs, {name: arrays[name] for name in engine.inputs})
        for name, result in zip(outputs, results, strict=True):
            arrays[name][:] = result
