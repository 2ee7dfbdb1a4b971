// Correlation on tensor cores, for FP16 channels-last inputs in whole, aligned 16-byte chunks.
//
// For one dy, a strip of 8 pixels of `a` meets 14 pixels of `b`. Multiplying 16 pixels of `b` by
// the strip, over the channels, gives a 16 × 8 matrix whose band 0 <= row - column < 7 holds the
// seven dx of every pixel. That is one mma instruction for each dy and 16 channels.
#include "cost_volume.cuh"
#include "mma.cuh"

namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

#if __CUDA_ARCH__ >= 800

constexpr int kResidentBlocks = 3;
constexpr int kCopiesUnrolled = 2;  // More would keep their addresses in registers, and spill.

DEVICE void start_copy(Chunk* target, const Half* source, bool present) {
  cp_async_16(target, source, present);
}
DEVICE void commit_copies() { cp_async_commit(); }
template <int Pending>
DEVICE void await_copies() {
  cp_async_wait<Pending>();
}

#else  // Turing has no asynchronous copy, and 64 KB of shared memory.

constexpr int kResidentBlocks = 1;
constexpr int kCopiesUnrolled = 16;  // All of them, so that the loads overlap.

DEVICE void start_copy(Chunk* target, const Half* source, bool present) {
  *target = read_chunk(source, present);
}
DEVICE void commit_copies() {}
template <int Pending>
DEVICE void await_copies() {}

#endif

// Calls `use(pixel, dx, sum)` for those of this lane's four sums that lie in the band.
template <class Use>
DEVICE void for_band(const float (&sums)[4], Use use) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int near = lane / 4 + i / 2 * 8, pixel = lane % 4 * 2 + i % 2, dx = near - pixel;
    if (dx >= 0 && dx < kSpan) use(pixel, dx, sums[i]);
  }
}

// A rectangle of an image on its way into shared memory, one step of channels at a time. A thread
// keeps its column and chunk, and steps down the rows.
template <int Rows, int Columns>
class Patch {
  static constexpr int kChunksInRow = Columns * kStepChunks;
  static constexpr int kRowsAtOnce = kThreads / kChunksInRow;
  static constexpr int kPasses = Rows / kRowsAtOnce;
  static_assert(Columns % 2 == 0 && Rows % kRowsAtOnce == 0);

 public:
  static constexpr int kChunks = Rows * kChunksInRow;

  // A pixel takes half of the 32 banks. Permuting its chunks by column puts one chunk of any eight
  // neighbours, which is what ldmatrix reads at once, into eight different groups of banks.
  static DEVICE int index(int row, int column, int chunk) {
    return row * kChunksInRow + column * kStepChunks + (chunk ^ (column / 2 % kStepChunks));
  }

  DEVICE Patch(const Image<Half>& image, int top, int left)
      : pass_stride_(kRowsAtOnce * image.row_stride()), channels_(image.channels) {
    const int row = threadIdx.x / kChunksInRow, column = threadIdx.x / kStepChunks % Columns;
    target_ = index(row, column, threadIdx.x % kStepChunks);
    source_ = image.at(first_channel(), top + row, left + column);
    rows_inside_ = 0;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      if (image.contains(top + row + pass * kRowsAtOnce, left + column)) rows_inside_ |= 1u << pass;
  }

  DEVICE void start_loading(Chunk* shared, int step) const {
    if (threadIdx.x >= kRowsAtOnce * kChunksInRow) return;
    const int c = step * kStepChannels;
    const unsigned wanted = c + first_channel() < channels_ ? rows_inside_ : 0;
    const Half* source = source_ + c;
#pragma unroll kCopiesUnrolled
    for (int pass = 0; pass < kPasses; ++pass, source += pass_stride_)
      start_copy(shared + target_ + pass * kRowsAtOnce * kChunksInRow, source, wanted >> pass & 1);
  }

 private:
  static DEVICE int first_channel() { return threadIdx.x % kStepChunks * kChunkChannels; }

  const long long pass_stride_;
  const int channels_;
  const Half* source_;
  int target_;
  unsigned rows_inside_;  // One bit for each pass.
};

// Results pass through shared memory, to leave in whole 16-byte pieces rather than one by one.
constexpr int kCostChunks = ceil_div(kDisplacements, kChunkChannels);
constexpr int kCostPitch = kCostChunks * kChunkChannels;

template <int Rows, int Columns>
DEVICE void write_tile(const Half* tile, const Image<Half>& costs, const Origin& origin) {
  constexpr int kPixels = Rows * Columns;
  if (costs.stored_channels == kCostPitch && can_hold<Chunk>(costs.data)) {
    for (int i = threadIdx.x; i < kPixels * kCostChunks; i += kThreads) {
      const int pixel = i / kCostChunks, c = i % kCostChunks * kChunkChannels;
      const int y = origin.y + pixel / Columns, x = origin.x + pixel % Columns;
      Chunk chunk = reinterpret_cast<const Chunk*>(tile)[i];
      if (c == kDisplacements - 1) chunk = {{chunk.item[0] & 0xffffu}};  // The rest is padding.
      if (costs.contains(y, x)) *reinterpret_cast<Chunk*>(costs.at(c, y, x)) = chunk;
    }
    return;
  }
  // Any other layout, with neighbouring threads on neighbouring addresses.
  const auto write = [&](int pixel, int c) {
    const int y = origin.y + pixel / Columns, x = origin.x + pixel % Columns;
    if (costs.contains(y, x))
      *costs.at(c, y, x) = c < kDisplacements ? tile[pixel * kCostPitch + c] : Half{};
  };
  if (costs.planar) {
    for (int i = threadIdx.x; i < kPixels * kDisplacements; i += kThreads)
      write(i % kPixels, i / kPixels);
  } else {
#pragma unroll 1
    for (int pixel = threadIdx.x / 32; pixel < kPixels; pixel += kWarps)
      for (int c = threadIdx.x % 32; c < costs.stored_channels; c += 32) write(pixel, c);
  }
}

// A warp takes `WarpRows` strips, one above the other, so that a row of `b`, once in registers,
// serves up to that many of them. `Stages` steps of channels are in shared memory or on their way.
template <int Rows, int Columns, int WarpRows, int Stages>
DEVICE void correlate_tile(const Tensor& first, const Tensor& second, const Tensor& result,
                           float negative_slope) {
  using PatchA = Patch<Rows, Columns>;
  using PatchB = Patch<Rows + 2 * kRadius, Columns + 2 * kRadius>;
  constexpr int kStrips = Columns / kStrip;
  static_assert(Rows / WarpRows * kStrips == kWarps);
  // `b` comes first: the two surplus rows of a product, outside the band, read past its end.
  const auto shared_b = [](int step) {
    return static_cast<Chunk*>(shared_memory()) +
           step % Stages * (PatchB::kChunks + PatchA::kChunks);
  };
  const auto shared_a = [&](int step) { return shared_b(step) + PatchB::kChunks; };

  const Origin origin = tile_origin<kAllChannels, Rows, Columns>(result);
  const Image<Half> a(first, origin.n), b(second, origin.n);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int top = warp / kStrips * WarpRows, left = warp % kStrips * kStrip;
  const int steps = ceil_div(a.channels, kStepChannels);

  const PatchA patch_a(a, origin.y, origin.x);
  const PatchB patch_b(b, origin.y - kRadius, origin.x - kRadius);
  const auto start_loading = [&](int step) {
    if (step < steps) {
      patch_a.start_loading(shared_a(step), step);
      patch_b.start_loading(shared_b(step), step);
    }
    commit_copies();  // Also when empty, since waiting counts commits.
  };

  float sums[WarpRows][kSpan][4] = {};
#pragma unroll 1
  for (int step = 0; step < Stages - 1; ++step) start_loading(step);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<Stages - 2>();
    __syncthreads();  // This step's stage is whole, and the previous step's is free.
    start_loading(step + Stages - 1);

#pragma unroll 1  // Unrolled, the second half's operands crowd the sums out of the registers.
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      unsigned own[ceil_div(WarpRows, 2)][4];  // Two strips to an ldmatrix.
#pragma unroll
      for (int row = 0; row < WarpRows; row += 2) {
        const int own_row = top + row + (WarpRows > 1 ? lane / 16 : 0);
        ldmatrix_x4(own[row / 2],
                    shared_a(step) + PatchA::index(own_row, left + lane % 8, chunk + lane / 8 % 2));
      }
      const Chunk* const lines =
          shared_b(step) + PatchB::index(top, left + lane % 16, chunk + lane / 16);
#pragma unroll
      for (int line = 0; line < WarpRows + 2 * kRadius; ++line) {
        unsigned near[4];
        ldmatrix_x4(near, lines + PatchB::index(line, 0, 0));
#pragma unroll
        for (int row = 0; row < WarpRows; ++row) {
          const int dy = line - row;
          const unsigned* const strip = own[row / 2] + row % 2 * 2;
          if (dy >= 0 && dy < kSpan) multiply(sums[row][dy], near, strip[0], strip[1]);
        }
      }
    }
  }

  __syncthreads();  // The stages are free to hold the result.
  Half* const tile = static_cast<Half*>(shared_memory());
  const Activation activate(a.channels, negative_slope);
#pragma unroll
  for (int row = 0; row < WarpRows; ++row)
#pragma unroll
    for (int dy = 0; dy < kSpan; ++dy) {
      Half* const strip = tile + ((top + row) * Columns + left) * kCostPitch + dy * kSpan;
      for_band(sums[row][dy], [&](int pixel, int dx, float sum) {
        strip[pixel * kCostPitch + dx] = to_half(activate(sum));
      });
    }
  __syncthreads();  // The result is whole.
  write_tile<Rows, Columns>(tile, Image<Half>(result, origin.n), origin);
}

// On a small map latency is all, so operands go straight from global memory into fragments, and 256
// channels take one round trip. A lane's eight channels are not the ones that mma assigns to it,
// but `a` and `b` are permuted alike, which leaves their product the same. A strip of fewer than
// 8 `Pixels` leaves columns of the product empty, to spread the smallest maps over more blocks.
template <int Pixels>
DEVICE void correlate_strip(const Tensor& first, const Tensor& second, const Tensor& result,
                            float negative_slope) {
  constexpr int kInFlight = 2;
  const Origin origin = tile_origin<kSpan, 1, Pixels>(result);
  const Image<Half> a(first, origin.n), b(second, origin.n);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int column = lane / 4, near_y = origin.y + origin.c / kSpan - kRadius;
  const int channels = origin.c < kDisplacements ? a.channels : 0;

  // This lane's pixel of the eight from `left` on, of which only the first `count` are needed.
  const auto read = [column](const Image<Half>& image, int c, int y, int left, int count) {
    const int x = left + column;
    const bool needed = column < count && c < image.channels && image.contains(y, x);
    return read_chunk(image.at(c, y, x), needed);
  };
  constexpr int kNear = Pixels + 2 * kRadius;

  float sums[4] = {};
#pragma unroll 1
  for (int step = warp * kInFlight; step * kStepChannels < channels; step += kWarps * kInFlight) {
    Chunk own[kInFlight], left[kInFlight], right[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int c = (step + i) * kStepChannels + lane % 4 * kChunkChannels;
      own[i] = read(a, c, origin.y, origin.x, Pixels);
      left[i] = read(b, c, near_y, origin.x - kRadius, kNear);
      right[i] = read(b, c, near_y, origin.x - kRadius + kStrip, kNear - kStrip);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        const unsigned near[4] = {left[i].item[k], right[i].item[k], left[i].item[k + 1],
                                  right[i].item[k + 1]};
        multiply(sums, near, own[i].item[k], own[i].item[k + 1]);
      }
  }
  auto* const shares = static_cast<StripSums<Pixels>*>(shared_memory());
  for_band(sums, [&](int pixel, int dx, float sum) {
    if (pixel < Pixels) shares[warp][pixel][dx] = sum;
  });
  finish_strip<kWarps>(shares, Image<Half>(result, origin.n), origin,
                       Activation(a.channels, negative_slope));
}

}  // namespace

KERNEL(correlation_mma_large, kThreads, kResidentBlocks) {
  correlate_tile<8, 16, 4, 2>(first, second, result, option);
}
KERNEL(correlation_mma_medium, kThreads) {
  correlate_tile<4, 8, 1, 4>(first, second, result, option);
}
KERNEL(correlation_mma_small, kThreads) { correlate_strip<8>(first, second, result, option); }
KERNEL(correlation_mma_tiny, kThreads) { correlate_strip<2>(first, second, result, option); }
