// Correlation without tensor cores: FP16 or FP32, in any layout and at any alignment.
#include "cost_volume.cuh"
#include "window.cuh"

namespace {

constexpr int kTileRows = 8;
constexpr int kTiledThreads = 32 * kSpan;

template <int N>
DEVICE void read_floats(float (&values)[N], const float* shared) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const auto quad = *reinterpret_cast<const Pack<float, 4>*>(shared + i);
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i + j] = quad.item[j];
  }
}

// A warp takes one dy for the whole tile. A thread takes `Run` pixels of a row and all seven dx,
// so that each value it reads from shared memory serves up to seven products.
template <class T, int Run>
DEVICE void correlate_tile(const Tensor& first, const Tensor& second, const Tensor& result,
                           float negative_slope) {
  constexpr int kColumns = 4 * Run;
  using WindowA = Window<T, kTileRows, kColumns, kTiledThreads>;
  using WindowB = Window<T, kTileRows + 2 * kRadius, kColumns + 2 * kMargin, kTiledThreads>;

  const Origin origin = tile_origin<kAllChannels, kTileRows, kColumns>(result);
  const Image<T> a(first, origin.n), b(second, origin.n);
  const int dy = threadIdx.x / 32, row = threadIdx.x % kTileRows;
  const int column = threadIdx.x % 32 / kTileRows * Run;

  float* const shared = static_cast<float*>(shared_memory());
  WindowA window_a(shared, a, 0, origin.y, origin.x);
  WindowB window_b(shared + WindowA::kFloats, b, 0, origin.y - kRadius, origin.x - kMargin);
  window_a.fetch();
  window_b.fetch();

  float sums[kSpan][Run] = {};
#pragma unroll 1
  for (int c = 0; c < a.channels; c += kDepth) {
    window_a.publish();
    window_b.publish();
    __syncthreads();  // The windows are whole.
    window_a.fetch();
    window_b.fetch();
#pragma unroll 2
    for (int plane = 0; plane < kDepth; ++plane) {
      float own[Run], near[Run + 2 * kMargin];
      read_floats(own, window_a.at(plane, row, column));
      read_floats(near, window_b.at(plane, row + dy, column));
#pragma unroll
      for (int dx = 0; dx < kSpan; ++dx)
#pragma unroll
        for (int i = 0; i < Run; ++i) sums[dx][i] += own[i] * near[i + dx + kMargin - kRadius];
    }
    __syncthreads();  // The windows are free.
  }

  const Image<T> costs(result, origin.n);
  const Activation activate(a.channels, negative_slope);
  const int y = origin.y + row, x = origin.x + column;
  if (y >= costs.height) return;
  if (costs.planar) {
#pragma unroll
    for (int dx = 0; dx < kSpan; ++dx)
#pragma unroll
      for (int i = 0; i < Run; i += 4) {
        float quad[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) quad[j] = activate(sums[dx][i + j]);
        store_quad(costs.at(dy * kSpan + dx, y, x + i), costs.width - x - i, quad);
      }
    return;
  }
#pragma unroll
  for (int i = 0; i < Run; ++i) {
    if (x + i >= costs.width) break;
    T* const pixel = costs.at(0, y, x + i);
#pragma unroll
    for (int dx = 0; dx < kSpan; ++dx) assign(pixel[dy * kSpan + dx], activate(sums[dx][i]));
#pragma unroll 1
    for (int c = kDisplacements + dy; c < costs.stored_channels; c += kSpan) pixel[c] = T{};
  }
}

constexpr int kShares = 32;

template <class T>
DEVICE void correlate_strip(const Tensor& first, const Tensor& second, const Tensor& result,
                            float negative_slope) {
  const Origin origin = tile_origin<kSpan, 1, kStrip>(result);
  const Image<T> a(first, origin.n), b(second, origin.n);
  const int pixel = threadIdx.x % kStrip, share = threadIdx.x / kStrip;
  const int x = origin.x + pixel, near_y = origin.y + origin.c / kSpan - kRadius;

  float sums[kSpan] = {};
  if (origin.c < kDisplacements) {
#pragma unroll 4
    for (int c = share; c < a.channels; c += kShares) {
      const float own = a.read_or_zero(c, origin.y, x);
#pragma unroll
      for (int dx = 0; dx < kSpan; ++dx)
        sums[dx] += own * b.read_or_zero(c, near_y, x + dx - kRadius);
    }
  }
  auto* const shares = static_cast<StripSums<kStrip>*>(shared_memory());
#pragma unroll
  for (int dx = 0; dx < kSpan; ++dx) shares[share][pixel][dx] = sums[dx];
  finish_strip<kShares>(shares, Image<T>(result, origin.n), origin,
                        Activation(a.channels, negative_slope));
}

}  // namespace

KERNEL(correlation_large_f16, kTiledThreads) {
  correlate_tile<Half, 8>(first, second, result, option);
}
KERNEL(correlation_large_f32, kTiledThreads) {
  correlate_tile<float, 8>(first, second, result, option);
}
KERNEL(correlation_medium_f16, kTiledThreads) {
  correlate_tile<Half, 4>(first, second, result, option);
}
KERNEL(correlation_medium_f32, kTiledThreads) {
  correlate_tile<float, 4>(first, second, result, option);
}
KERNEL(correlation_small_f16, kShares * kStrip) {
  correlate_strip<Half>(first, second, result, option);
}
KERNEL(correlation_small_f32, kShares * kStrip) {
  correlate_strip<float>(first, second, result, option);
}
