// What the correlation kernels share: the search range and the last step.
#pragma once

#include "tensor.cuh"

constexpr int kRadius = 3;
constexpr int kSpan = 2 * kRadius + 1;
constexpr int kDisplacements = kSpan * kSpan;

// From a sum over channels to the result: the mean, then leaky ReLU.
struct Activation {
  float scale, negative_slope;

  DEVICE Activation(int channels, float slope) : scale(1.0f / channels), negative_slope(slope) {}

  DEVICE float operator()(float sum) const {
    const float mean = sum * scale;
    return mean < 0.0f ? mean * negative_slope : mean;
  }
};

// The kernels for small maps give a block one dy for a strip of at most 8 pixels, and share the
// input's channels among its threads. Each share leaves its sums in shared memory.
constexpr int kStrip = 8;
template <int Pixels>
using StripSums = float[Pixels][kSpan];

template <int Shares, int Pixels, class T>
DEVICE void finish_strip(const StripSums<Pixels>* shares, const Image<T>& costs,
                         const Origin& origin, const Activation& activate) {
  __syncthreads();  // Every share is written.
  const int pixel = threadIdx.x / kSpan, dx = threadIdx.x % kSpan;
  if (pixel >= Pixels || origin.x + pixel >= costs.width) return;
  float sum = 0.0f;
#pragma unroll
  for (int share = 0; share < Shares; ++share) sum += shares[share][pixel][dx];
  costs.write(origin.c + dx, origin.y, origin.x + pixel, activate(sum));
}
