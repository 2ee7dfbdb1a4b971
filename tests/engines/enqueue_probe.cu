// The C++ plugins' `enqueue` over a CUDA runtime that only notes a launch's tensors.
#include <cuda_runtime_api.h>

#include "kernels/tensor.cuh"

static Tensor* noted;
static Step* noted_step;

static cudaError_t note(const void*, dim3, dim3, void** arguments, size_t, cudaStream_t) {
  for (int at = 0; at < 3; ++at) noted[at] = *static_cast<Tensor*>(arguments[at]);
  *noted_step = *static_cast<Step*>(arguments[4]);
  return cudaSuccess;
}

#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaDeviceGetAttribute(...) cudaSuccess
#define cudaLaunchKernel note
#include "native/plugin.h"

#define DEFINE(name, ...) extern "C" __global__ void name(Tensor, Tensor, Tensor, float, Step) {}
METAFIT_KERNELS(DEFINE)

// `given` holds the channels of the `count` tensors, then their formats.
extern "C" int enqueue(int operation, int layout, int count, const int* given, Tensor* launched,
                       Step* step) {
  using namespace metafit;
  const Op op{"probe", Operation(operation)};
  Fields fields(op.operation);
  fields.read({"layout", &layout, PluginFieldType::kINT32, 1});
  PluginTensorDesc tensors[5];
  for (int at = 0; at < count; ++at)
    tensors[at] = {{4, {2, given[at], 5, 6}}, DataType::kHALF, TensorFormat(given[count + at])};
  void* const pointers[5] = {};
  noted = launched, noted_step = step;
  Plugin* const plugin = Plugin(op, fields).attachToContext(nullptr);
  const int inputs = count - plugin->getNbOutputs();
  const int status =
      plugin->enqueue(tensors, tensors + inputs, pointers, pointers + inputs, nullptr, nullptr);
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
