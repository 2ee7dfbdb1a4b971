// What the kernels on tensor cores share: 16-byte operands, and a product 16 channels deep.
#pragma once

#include "tensor.cuh"

// Eight channels of one pixel, two to a register. Channels advance four chunks at a time.
using Chunk = Pack<unsigned, 4>;
constexpr int kChunkChannels = 8, kStepChunks = 4, kStepChannels = kStepChunks * kChunkChannels;

DEVICE Chunk read_chunk(const void* source, bool present) {
  Chunk chunk = {};
  if (present) chunk = *static_cast<const Chunk*>(source);
  return chunk;
}

// Adds the product of a 16 × 16 matrix and a 16 × 8 one. Turing's instruction is half as deep.
DEVICE void multiply(float (&sum)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
#if __CUDA_ARCH__ >= 800
  mma_m16n8k16(sum, left, right0, right1);
#else
  mma_m16n8k8(sum, left[0], left[1], right0);
  mma_m16n8k8(sum, left[2], left[3], right1);
#endif
}
