// Bilinear sampling: of features by a flow, of a flow by an offset, and both in one launch.
// Positions and weights are FP32 whatever the features' type.
#include "tensor.cuh"

namespace {

// The flags of `Sampling` in tensors.py, and where they put a position.
struct Sampling {
  bool zero_padding, unaligned;

  DEVICE Sampling(float option)
      : zero_padding(static_cast<int>(option) & 1), unaligned(static_cast<int>(option) & 2) {}

  // The pixel that a coordinate in [-1, 1] names.
  DEVICE float position(float coordinate, int size) const {
    const float share = (coordinate + 1.0f) * 0.5f;
    return unaligned ? share * size - 0.5f : share * (size - 1);
  }

  // The pixel that is read for `pixel`, which the network turns into a coordinate as if corners
  // were aligned. If they are, that and `position` cancel.
  DEVICE float round_trip(float pixel, int size) const {
    return unaligned ? pixel * size / (size - 1) - 0.5f : pixel;
  }
};

// The four pixels around a position. One outside the image is never read, and counts as zero.
struct Taps {
  long long offset[4];  // Of each pixel's first channel.
  float weight[4];
  bool inside[4];

  template <class T>
  DEVICE Taps(const Image<T>& image, float y, float x, bool zero_padding) {
    // Clamping also tames NaN, for which fmaxf gives its other operand, and infinities.
    const float reach = zero_padding ? 1.0f : 0.0f;
    y = fminf(fmaxf(y, -reach), image.height - 1 + reach);
    x = fminf(fmaxf(x, -reach), image.width - 1 + reach);
    const int top = static_cast<int>(floorf(y)), left = static_cast<int>(floorf(x));
    const float down = y - top, right = x - left;
    const long long corner = image.offset(top, left);
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const int dy = tap / 2, dx = tap % 2;
      offset[tap] = corner + dy * image.row_stride() + dx * image.pixel_stride;
      weight[tap] = (dy ? down : 1.0f - down) * (dx ? right : 1.0f - right);
      inside[tap] = image.contains(top + dy, left + dx);
    }
  }

  // Loads have predicates rather than branches, so that those of several channels overlap.
  template <class T>
  DEVICE float sample(const Image<T>& image, int c) const {
    const T* const channel = image.at(c, 0, 0);
    float sum = 0.0f;
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const T* const source = channel + offset[tap];
      sum += weight[tap] * to_float(inside[tap] && c < image.channels ? *source : T{});
    }
    return sum;
  }
};

// One pixel of a flow.
struct alignas(8) Point {
  float x, y;
};

template <class T>
DEVICE Taps follow(const Image<T>& features, Point point, Sampling sampling) {
  return Taps(features, sampling.position(point.y, features.height),
              sampling.position(point.x, features.width), sampling.zero_padding);
}

template <class T>
DEVICE Point read_point(const Image<T>& image, int y, int x) {
  return {image.read_or_zero(0, y, x), image.read_or_zero(1, y, x)};
}

DEVICE void write_point(const Image<float>& flow, int y, int x, Point point) {
  for (int c = 0; c < flow.stored_channels; ++c) flow.write(c, y, x, c ? point.y : point.x);
}

DEVICE Point composed_at(const Image<float>& flow, int y, int x, Point offset, Sampling sampling) {
  const Taps taps(flow, sampling.round_trip(y + offset.y, flow.height),
                  sampling.round_trip(x + offset.x, flow.width), false);
  return {taps.sample(flow, 0), taps.sample(flow, 1)};
}

// Doubling puts a pixel a quarter of the way from the coarse one that holds it to the next nearest.
DEVICE Point quarter_way(Point own, Point next) {
  return {0.75f * own.x + 0.25f * next.x, 0.75f * own.y + 0.25f * next.y};
}

DEVICE int nearest_within(int index, int extent) { return index < 0 ? 0 : min(index, extent - 1); }

// The flow that a warp follows at (y, x) of its tile. Every thread of the block must ask for it.
// With a step, the block composes the pixels under its tile once, in shared memory. For doubling,
// those are a quarter as many and a rim, which repeats the edge where the image ends.
template <int Rows, int Columns>
DEVICE Point flow_at(const Tensor& given, const Step* step, Origin origin, int y, int x,
                     bool stores, Sampling sampling) {
  const Image<float> flow(given, origin.n);
  if (!step) return read_point(flow, y, x);

  const Image<float> stepped(step->flow, origin.n);
  const bool doubles = stepped.height > flow.height;
  const int top = doubles ? origin.y / 2 - 1 : origin.y;
  const int left = doubles ? origin.x / 2 - 1 : origin.x;
  const int rows = doubles ? Rows / 2 + 2 : Rows, columns = doubles ? Columns / 2 + 2 : Columns;
  Point* const patch = static_cast<Point*>(shared_memory());
  const int place = threadIdx.x;
  if (place < rows * columns) {
    const int row = nearest_within(top + place / columns, flow.height);
    const int column = nearest_within(left + place % columns, flow.width);
    const Point offset = step->offset_is_half
                             ? read_point(Image<Half>(step->offset, origin.n), row, column)
                             : read_point(Image<float>(step->offset, origin.n), row, column);
    patch[place] = composed_at(flow, row, column, offset, sampling);
  }
  __syncthreads();  // The patch is whole.

  const Point* const own = patch + ((y >> doubles) - top) * columns + (x >> doubles) - left;
  Point point = *own;
  if (doubles) {
    const int across = x % 2 ? 1 : -1, down = y % 2 ? columns : -columns;
    point = quarter_way(quarter_way(point, own[across]),
                        quarter_way(own[down], own[down + across]));
  }
  if (stores && stepped.contains(y, x)) write_point(stepped, y, x, point);
  return point;
}

constexpr int kTileRows = 4;
constexpr int kVectorColumns = 8, kPixelLanes = 8, kPacksPerLane = 2;
constexpr int kVectorThreads = kTileRows * kVectorColumns * kPixelLanes;

// Channels-last, with pixels that start on 16 bytes. Eight lanes cover a 128-byte line of a pixel,
// and a tile's neighbouring pixels find each other's taps in the L1 cache.
template <class T>
DEVICE void warp_vectors(const Tensor& first, const Tensor& second, const Tensor& result,
                         Sampling sampling, const Step* step = nullptr) {
  constexpr int kItems = 16 / sizeof(T), kLine = kPixelLanes * kItems;
  using Vector = Pack<T, kItems>;
  const Origin origin = tile_origin<kPacksPerLane * kLine, kTileRows, kVectorColumns>(result);
  const Image<T> features(first, origin.n), warped(result, origin.n);
  const int pixel = threadIdx.x / kPixelLanes;
  const int y = origin.y + pixel / kVectorColumns, x = origin.x + pixel % kVectorColumns;
  const int first_channel = origin.c + threadIdx.x % kPixelLanes * kItems;
  const Point point = flow_at<kTileRows, kVectorColumns>(second, step, origin, y, x,
                                                         first_channel == 0, sampling);
  if (!warped.contains(y, x) || first_channel >= warped.stored_channels) return;
  const Taps taps = follow(features, point, sampling);

  // All loads come before the first store, which might alias them for all the compiler knows.
  Vector corners[kPacksPerLane][4] = {};
#pragma unroll
  for (int pack = 0; pack < kPacksPerLane; ++pack)
#pragma unroll
    for (int tap = 0; tap < 4; ++tap) {
      const int c = first_channel + pack * kLine;
      const T* const source = features.data + taps.offset[tap] + c;
      if (taps.inside[tap] && c < features.channels)
        corners[pack][tap] = *reinterpret_cast<const Vector*>(source);
    }
#pragma unroll
  for (int pack = 0; pack < kPacksPerLane; ++pack) {
    const int c = first_channel + pack * kLine;
    Vector blend;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      float sum = 0.0f;
#pragma unroll
      for (int tap = 0; tap < 4; ++tap)
        sum += taps.weight[tap] * to_float(corners[pack][tap].item[i]);
      assign(blend.item[i], c + i < features.channels ? sum : 0.0f);
    }
    if (c < warped.stored_channels) *reinterpret_cast<Vector*>(warped.at(c, y, x)) = blend;
  }
}

constexpr int kScalarChannels = 8, kScalarColumns = 32;
constexpr int kScalarThreads = kTileRows * kScalarColumns;

// Any layout. A warp takes a row of 32 pixels, which is contiguous in a planar result.
template <class T>
DEVICE void warp_scalars(const Tensor& first, const Tensor& second, const Tensor& result,
                         Sampling sampling, const Step* step = nullptr) {
  const Origin origin = tile_origin<kScalarChannels, kTileRows, kScalarColumns>(result);
  const Image<T> features(first, origin.n), warped(result, origin.n);
  const int y = origin.y + threadIdx.x / kScalarColumns;
  const int x = origin.x + threadIdx.x % kScalarColumns;
  const Point point =
      flow_at<kTileRows, kScalarColumns>(second, step, origin, y, x, origin.c == 0, sampling);
  if (!warped.contains(y, x)) return;
  const Taps taps = follow(features, point, sampling);

  float values[kScalarChannels];
#pragma unroll
  for (int i = 0; i < kScalarChannels; ++i) values[i] = taps.sample(features, origin.c + i);
#pragma unroll
  for (int i = 0; i < kScalarChannels; ++i) warped.write(origin.c + i, y, x, values[i]);
}

template <class T>
DEVICE void compose(const Tensor& first, const Tensor& second, const Tensor& result,
                    Sampling sampling) {
  const Origin origin = tile_origin<kAllChannels, kTileRows, kScalarColumns>(result);
  const Image<float> flow(first, origin.n), composed(result, origin.n);
  const Image<T> offset(second, origin.n);
  const int y = origin.y + threadIdx.x / kScalarColumns;
  const int x = origin.x + threadIdx.x % kScalarColumns;
  if (!composed.contains(y, x)) return;
  write_point(composed, y, x, composed_at(flow, y, x, read_point(offset, y, x), sampling));
}

}  // namespace

KERNEL(warp_vector_f16, kVectorThreads) { warp_vectors<Half>(first, second, result, option); }
KERNEL(warp_vector_f32, kVectorThreads) { warp_vectors<float>(first, second, result, option); }
KERNEL(warp_scalar_f16, kScalarThreads) { warp_scalars<Half>(first, second, result, option); }
KERNEL(warp_scalar_f32, kScalarThreads) { warp_scalars<float>(first, second, result, option); }
KERNEL(compose_flow_f16, kScalarThreads) { compose<Half>(first, second, result, option); }
KERNEL(compose_flow_f32, kScalarThreads) { compose<float>(first, second, result, option); }

KERNEL(compose_warp_vector_f16, kVectorThreads) {
  warp_vectors<Half>(first, second, result, option, &step);
}
KERNEL(compose_warp_vector_f32, kVectorThreads) {
  warp_vectors<float>(first, second, result, option, &step);
}
KERNEL(compose_warp_scalar_f16, kScalarThreads) {
  warp_scalars<Half>(first, second, result, option, &step);
}
KERNEL(compose_warp_scalar_f32, kScalarThreads) {
  warp_scalars<float>(first, second, result, option, &step);
}
