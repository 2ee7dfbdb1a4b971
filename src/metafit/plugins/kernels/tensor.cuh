// Tensors in either layout, vector access to them, and a block's place in the result.
#pragma once

#include "ptx.cuh"

// N × C × H × W. Planar if `pitch` is 0; otherwise channels-last, `pitch` elements to a pixel.
struct Tensor {
  void* data;
  int batch, channels, height, width, pitch;
};

// `Step` of tensors.py. Only the kernels of compose_warp read it.
struct Step {
  Tensor offset, flow;
  int offset_is_half;
};

// Threads, shared memory and tile of each kernel are listed in plan.py too.
#define KERNEL(name, ...)                                   \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
      name(Tensor first, Tensor second, Tensor result, float option, Step step)

DEVICE float to_float(float value) { return value; }
DEVICE void assign(float& target, float value) { target = value; }
DEVICE void assign(Half& target, float value) { target = to_half(value); }

__host__ __device__ constexpr int ceil_div(int count, int step) {
  return (count + step - 1) / step;
}

DEVICE bool within(int index, int extent) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(extent);
}

// N elements that move in one instruction.
template <class T, int N>
struct alignas(N * sizeof(T)) Pack {
  T item[N];
};

template <class P>
DEVICE bool can_hold(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer) % alignof(P) == 0;
}

// One item of a tensor's batch. Offsets are 64 bits wide.
template <class T>
struct Image {
  T* data;
  int channels, stored_channels, height, width, pixel_stride;
  long long channel_stride;
  bool planar;

  DEVICE Image(const Tensor& tensor, int n)
      : channels(tensor.channels), height(tensor.height), width(tensor.width) {
    const long long pixels = static_cast<long long>(height) * width;
    planar = tensor.pitch == 0;
    stored_channels = planar ? channels : tensor.pitch;
    pixel_stride = planar ? 1 : tensor.pitch;
    channel_stride = planar ? pixels : 1;
    data = static_cast<T*>(tensor.data) + n * pixels * stored_channels;
  }

  DEVICE bool contains(int y, int x) const { return within(y, height) && within(x, width); }

  DEVICE long long row_stride() const { return static_cast<long long>(width) * pixel_stride; }

  DEVICE long long offset(int y, int x) const {
    return (static_cast<long long>(y) * width + x) * pixel_stride;
  }

  DEVICE T* at(int c, int y, int x) const { return data + c * channel_stride + offset(y, x); }

  DEVICE float read_or_zero(int c, int y, int x) const {
    const T* const source = at(c, y, x);
    return to_float(contains(y, x) ? *source : T{});
  }

  // Writes nothing past the last stored channel, and zero in the padding.
  DEVICE void write(int c, int y, int x, float value) const {
    if (c < stored_channels) assign(*at(c, y, x), c < channels ? value : 0.0f);
  }
};

// Writes the first `count` of four neighbours in memory.
template <class T>
DEVICE void store_quad(T* target, int count, const float (&values)[4]) {
  Pack<T, 4> quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) assign(quad.item[i], values[i]);
  if (count >= 4 && can_hold<Pack<T, 4>>(target)) {
    *reinterpret_cast<Pack<T, 4>*>(target) = quad;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < count) target[i] = quad.item[i];
}

// The first element of this block's tile of the result. Channel slices are numbered fastest, then
// columns and rows, so that blocks which share input run together and find it in the L2 cache.
struct Origin {
  int n, c, y, x;
};

constexpr int kAllChannels = 0;

template <int Channels, int Rows, int Columns>
DEVICE Origin tile_origin(const Tensor& result) {
  unsigned block = blockIdx.x;
  const auto next = [&block](int extent, int step) {
    const unsigned tiles = ceil_div(extent, step), index = block % tiles;
    block /= tiles;
    return static_cast<int>(index) * step;
  };
  Origin origin = {};
  if (Channels != kAllChannels)
    origin.c = next(result.pitch ? result.pitch : result.channels, Channels);
  origin.x = next(result.width, Columns);
  origin.y = next(result.height, Rows);
  origin.n = block;
  return origin;
}
