// Launches the kernels on pointers and a stream: launch.py, in C++. Knows nothing of TensorRT.
#pragma once

#include <cuda_runtime_api.h>

#include <climits>
#include <iterator>

#include "../kernels/tensor.cuh"
#include "plan.h"

#define METAFIT_DECLARE(name, ...) \
  extern "C" __global__ void name(Tensor, Tensor, Tensor, float, Step);
METAFIT_KERNELS(METAFIT_DECLARE)
#undef METAFIT_DECLARE

namespace metafit {

class Launcher {
 public:
  // Loads the kernels on the current GPU, so that `launch` only ever enqueues.
  cudaError_t load() {
    int device;
    if (const cudaError_t error = cudaGetDevice(&device)) return error;
    if (device == device_) return cudaSuccess;
    for (size_t at = 0; at < std::size(kKernels); ++at)
      if (const cudaError_t error = cudaFuncSetAttribute(
              function(at), cudaFuncAttributeMaxDynamicSharedMemorySize, kKernels[at].shared_bytes))
        return error;
    const cudaError_t error =
        cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device);
    if (!error) device_ = device;
    return error;
  }

  // `offset` and `flow` are the step, which only kComposeWarp has.
  cudaError_t launch(Operation operation, const Operand& first, const Operand& second,
                     const Operand& result, float option, const Operand& offset,
                     const Operand& flow, cudaStream_t stream) const {
    if (device_ < 0) return cudaErrorInitializationError;
    const KernelIndex chosen = choose(operation, first, second, result, multiprocessors_);
    const Kernel& kernel = kKernels[chosen];
    const int64_t blocks = kernel.blocks(result);
    if (blocks == 0) return cudaSuccess;
    if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
    Tensor tensors[] = {argument(first), argument(second), argument(result)};
    Step step = {argument(offset), argument(flow), offset.half};
    void* arguments[] = {&tensors[0], &tensors[1], &tensors[2], &option, &step};
    return cudaLaunchKernel(function(chosen), dim3(blocks), dim3(kernel.threads), arguments,
                            kernel.shared_bytes, stream);
  }

 private:
  static const void* function(size_t index) {
#define METAFIT_ADDRESS(name, ...) reinterpret_cast<const void*>(name),
    static const void* const functions[] = {METAFIT_KERNELS(METAFIT_ADDRESS)};
#undef METAFIT_ADDRESS
    return functions[index];
  }

  static Tensor argument(const Operand& t) {
    return {const_cast<void*>(t.data), t.batch, t.channels, t.height, t.width, t.pitch};
  }

  int device_ = -1, multiprocessors_ = 0;
};

}  // namespace metafit
