// One warp instruction each, on registers that the test fills lane by lane.
#include "tensor.cuh"

KERNEL(probe_mma_k16, 32) {
  const auto* a = static_cast<unsigned(*)[4]>(first.data) + threadIdx.x;
  const auto* b = static_cast<unsigned*>(second.data) + 2 * threadIdx.x;
  mma_m16n8k16(static_cast<float(*)[4]>(result.data)[threadIdx.x], *a, b[0], b[1]);
}

KERNEL(probe_mma_k8, 32) {
  const auto* a = static_cast<unsigned*>(first.data) + 2 * threadIdx.x;
  const auto* b = static_cast<unsigned*>(second.data) + threadIdx.x;
  mma_m16n8k8(static_cast<float(*)[4]>(result.data)[threadIdx.x], a[0], a[1], b[0]);
}

KERNEL(probe_ldmatrix, 32) {
  ldmatrix_x4(static_cast<unsigned(*)[4]>(result.data)[threadIdx.x],
              static_cast<unsigned*>(first.data) + 4 * threadIdx.x);
}
