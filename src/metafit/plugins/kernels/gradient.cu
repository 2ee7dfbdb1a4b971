// The correlation's gradients. With d running over the 49 displacements, and g the gradient
// of the result:
//
//   grad_a[c, p] = sum over d of g[d, p]      · b[c, p + d] / C
//   grad_b[c, p] = sum over d of g[-d, p + d] · a[c, p + d] / C
//
// Both gather: a 7 × 7 filter whose weights depend on the pixel but not on the channel. One thread
// makes each sum in a fixed order, so there are no atomics and results repeat exactly.
#include "cost_volume.cuh"
#include "window.cuh"

namespace {

constexpr int kTileChannels = 64, kTileRows = 8, kTileColumns = 32;
// A thread takes two pixels, one above the other, which share six of their seven rows of input.
constexpr int kPixels = 2;
constexpr int kThreads = kTileRows / kPixels * kTileColumns;

template <class T>
DEVICE void write_channels(const Image<T>& image, int c, int y, int x, const float (&values)[4]) {
  if (!image.planar && c + 4 <= image.channels) return store_quad(image.at(c, y, x), 4, values);
#pragma unroll
  for (int i = 0; i < 4; ++i) image.write(c + i, y, x, values[i]);
}

template <class T>
DEVICE void gather_gradient(const Tensor& first, const Tensor& second, const Tensor& result,
                            bool of_b) {
  const Origin origin = tile_origin<kTileChannels, kTileRows, kTileColumns>(result);
  const Image<T> upstream(first, origin.n), other(second, origin.n), gradient(result, origin.n);
  const int row = threadIdx.x / kTileColumns * kPixels, column = threadIdx.x % kTileColumns;
  const int y = origin.y + row, x = origin.x + column;

  // For `b`, each weight comes from the pixel that it multiplies, and the channels run backwards.
  const int reach = of_b ? 1 : 0;
  const long long next_channel = of_b ? -upstream.channel_stride : upstream.channel_stride;
  const long long next_dx = next_channel + reach * upstream.pixel_stride;
  const long long next_dy = reach * (upstream.row_stride() - kSpan * upstream.pixel_stride);
  float weights[kPixels][kSpan][kSpan];
#pragma unroll
  for (int pixel = 0; pixel < kPixels; ++pixel) {
    const int top = y + pixel - reach * kRadius, left = x - reach * kRadius;
    const T* source = upstream.at(reach * (kDisplacements - 1), top, left);
#pragma unroll
    for (int dy = 0; dy < kSpan; ++dy, source += next_dy)
#pragma unroll
      for (int dx = 0; dx < kSpan; ++dx, source += next_dx) {
        const bool inside = upstream.contains(top + reach * dy, left + reach * dx);
        weights[pixel][dy][dx] = to_float(inside ? *source : T{});
      }
  }

  const float scale = 1.0f / other.channels;
  const int end = min(origin.c + kTileChannels, gradient.stored_channels);
  Window<T, kTileRows + 2 * kRadius, kTileColumns + 2 * kMargin, kThreads> window(
      static_cast<float*>(shared_memory()), other, origin.c, origin.y - kRadius,
      origin.x - kMargin);
#pragma unroll 1
  for (int c = origin.c; c < end; c += kDepth) {
    window.fetch();
    __syncthreads();  // The window is free.
    window.publish();
    __syncthreads();  // The window is whole.

#pragma unroll 1
    for (int plane = 0; plane < kDepth; plane += 4) {
      float sums[kPixels][4] = {};
#pragma unroll
      for (int line = 0; line < kSpan + kPixels - 1; ++line)
#pragma unroll
        for (int dx = 0; dx < kSpan; ++dx)
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float value = *window.at(plane + i, row + line, column + dx + kMargin - kRadius);
#pragma unroll
            for (int pixel = 0; pixel < kPixels; ++pixel) {
              const int dy = line - pixel;
              if (dy >= 0 && dy < kSpan) sums[pixel][i] += weights[pixel][dy][dx] * value;
            }
          }
#pragma unroll
      for (int pixel = 0; pixel < kPixels; ++pixel) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[pixel][i] *= scale;
        if (gradient.contains(y + pixel, x))
          write_channels(gradient, c + plane, y + pixel, x, sums[pixel]);
      }
    }
  }
}

}  // namespace

KERNEL(gradient_f16, kThreads) { gather_gradient<Half>(first, second, result, option != 0); }
KERNEL(gradient_f32, kThreads) { gather_gradient<float>(first, second, result, option != 0); }
