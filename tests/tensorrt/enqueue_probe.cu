// The C++ plugins' `enqueue` over a CUDA runtime that only notes a launch's tensors.
#include <cuda_runtime_api.h>

#include "kernels/tensor.cuh"

static Tensor* noted;

static cudaError_t note(const void*, dim3, dim3, void** arguments, size_t, cudaStream_t) {
  for (int at = 0; at < 3; ++at) noted[at] = *static_cast<Tensor*>(arguments[at]);
  return cudaSuccess;
}

#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaDeviceGetAttribute(...) cudaSuccess
#define cudaLaunchKernel note
#include "native/plugin.h"

#define DEFINE(name, ...) extern "C" __global__ void name(Tensor, Tensor, Tensor, float) {}
METAFIT_KERNELS(DEFINE)

// `given` holds the channels of the three tensors, then their formats.
extern "C" int enqueue(int operation, int layout, const int* given, Tensor* launched) {
  using namespace metafit;
  const Op op{"probe", Operation(operation)};
  Fields fields(op.operation);
  fields.read({"layout", &layout, PluginFieldType::kINT32, 1});
  PluginTensorDesc tensors[3];
  for (int at = 0; at < 3; ++at)
    tensors[at] = {{4, {2, given[at], 5, 6}}, DataType::kHALF, TensorFormat(given[3 + at])};
  void* const pointers[3] = {};
  noted = launched;
  Plugin* const plugin = Plugin(op, fields).attachToContext(nullptr);
  const int status = plugin->enqueue(tensors, tensors + 2, pointers, pointers + 2, nullptr, nullptr);
  delete plugin;
  return status;
}

// The kernel's option for a node with these fields.
extern "C" float option(int operation, int count, const char* const* names, const float* values) {
  using namespace metafit;
  Fields fields{Operation(operation)};
  for (int at = 0; at < count; ++at) {
    const int whole = values[at];
    if (!fields.read({names[at], &whole, PluginFieldType::kINT32, 1}))
      fields.read({names[at], values + at, PluginFieldType::kFLOAT32, 1});
  }
  return fields.option();
}
