// A rectangle of an image on its way into shared memory, 8 channels at a time. Whatever the image's
// type and layout, it arrives as planar FP32, with zeros for what lies outside the image.
#pragma once

#include "tensor.cuh"

constexpr int kDepth = 8;
// Columns on either side of a tile: the radius, rounded up so that vector loads stay aligned.
constexpr int kMargin = 4;

// A thread moves quads: four columns of a planar image, or four channels of a channels-last one.
// Either way it keeps its column and its place among the 8 channels, and steps down the rows.
template <class T, int Rows, int Columns, int Threads>
class Window {
  using Quad = Pack<T, 4>;
  static constexpr int kQuadsInRow = kDepth * Columns / 4;
  static constexpr int kRowsAtOnce = Threads / kQuadsInRow;
  static constexpr int kPasses = ceil_div(Rows, kRowsAtOnce);

  // Both strides are odd multiples of 16 bytes, which spreads rows and planes over the banks.
  static constexpr int kRowStride = Columns + 4;
  static constexpr int kPlaneStride = Rows * kRowStride + 4;
  static_assert(Columns % 8 == 0 && Rows % 2 == 0);

 public:
  static constexpr int kFloats = kDepth * kPlaneStride;

  // `left` is a multiple of 4, so no quad straddles the image's left edge.
  DEVICE Window(float* shared, const Image<T>& image, int first_channel, int top, int left)
      : shared_(shared), image_(image) {
    const int quad = threadIdx.x % kQuadsInRow;
    const int plane = image.planar ? quad / (Columns / 4) : quad % (kDepth / 4) * 4;
    const int column = image.planar ? quad % (Columns / 4) * 4 : quad / (kDepth / 4);
    row_ = threadIdx.x < kRowsAtOnce * kQuadsInRow ? threadIdx.x / kQuadsInRow : Rows;
    target_ = at(plane, row_, column);
    c_ = first_channel + plane;
    x_ = left + column;
    source_ = image.at(c_, top + row_, x_);
    rows_inside_ = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (row(pass) < Rows && image.contains(top + row(pass), x_)) rows_inside_ |= 1u << pass;
  }

  DEVICE float* at(int plane, int row, int column) const {
    return shared_ + plane * kPlaneStride + row * kRowStride + column;
  }

  // Starts loading the next 8 channels into registers. Nothing waits for them until `publish`.
  DEVICE void fetch() {
    const unsigned wanted = c_ < image_.channels ? rows_inside_ : 0;
    const int run = image_.planar ? image_.width - x_ : image_.channels - c_;
    const long long step = kRowsAtOnce * image_.row_stride();
    const T* source = source_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) quads_[pass] = Quad{};
    if (run >= 4 && can_hold<Quad>(source) && step % 4 == 0) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += step)
        if (wanted >> pass & 1) quads_[pass] = *reinterpret_cast<const Quad*>(source);
    } else if (wanted) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass, source += step)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (wanted >> pass & 1 && i < run) quads_[pass].item[i] = source[i];
    }
    c_ += kDepth;
    source_ += kDepth * image_.channel_stride;
  }

  DEVICE void publish() const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (row(pass) >= Rows) break;
      float* const target = target_ + pass * kRowsAtOnce * kRowStride;
      Pack<float, 4> wide;
#pragma unroll
      for (int i = 0; i < 4; ++i) wide.item[i] = to_float(quads_[pass].item[i]);
      if (image_.planar) {
        *reinterpret_cast<Pack<float, 4>*>(target) = wide;
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) target[i * kPlaneStride] = wide.item[i];
      }
    }
  }

 private:
  DEVICE int row(int pass) const { return row_ + pass * kRowsAtOnce; }

  float* const shared_;
  const Image<T> image_;
  const T* source_;
  float* target_;
  int c_, x_, row_;
  unsigned rows_inside_;  // One bit for each pass.
  Quad quads_[kPasses];
};
