// An FP16 convolution on tensor cores, with the bias, residual and activation that follow it.
//
// One picture makes small products, so latency is all. Operands go straight from global memory into
// fragments, and a block's warps share out the depth of the product as well as its pixels.
#include "layer.cuh"
#include "mma.cuh"

namespace {

// A warp multiplies groups of 32 filters by strips of 8 pixels. A lane ends with four neighbouring
// channels of two neighbouring pixels.
constexpr int kGroupChannels = 32, kGroupChunks = kGroupChannels * kStepChunks, kStripPixels = 8;
constexpr int kLineChunks = 8;
using Quad = Pack<float, 4>;

// A division of small numbers, in three instructions.
struct Divisor {
  float reciprocal;

  DEVICE Divisor(int value) : reciprocal(1.0f / value) {}
  DEVICE int into(int number) const { return static_cast<int>((number + 0.5f) * reciprocal); }
};

// One bit for each of `size` places from `first` on, set if the place is within `extent`.
DEVICE unsigned bits_within(int first, int size, int extent) {
  return (1u << min(size, extent - first)) - (1u << -min(first, 0));
}

DEVICE float activate(float value, float slope) { return value < 0.0f ? value * slope : value; }

DEVICE Pack<Half, 4>& quad_at(const Tensor& tensor, int pixel, int c) {
  Half* const first = static_cast<Half*>(tensor.data) + pixel * tensor.pitch + c;
  return *reinterpret_cast<Pack<Half, 4>*>(first);
}

// Writes four channels of a pixel. `terms` points at their bias, scale and shift.
DEVICE void finish(const Layer& layer, int pixel, int c, const Quad& sums, const Quad* terms) {
  Pack<Half, 4> result = {}, normalised;
  if (layer.residual.data) result = quad_at(layer.residual, pixel, c);
  const Quad bias = terms[0], scale = terms[1], shift = terms[2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float residual = c + i < layer.result.channels ? to_float(result.item[i]) : 0.0f;
    result.item[i] = to_half(activate(sums.item[i] + bias.item[i] + residual, layer.slope));
    const float scaled = to_float(result.item[i]) * scale.item[i] + shift.item[i];
    normalised.item[i] = to_half(activate(scaled, layer.normalised_slope));
  }
  quad_at(layer.result, pixel, c) = result;
  if (layer.normalised.data) quad_at(layer.normalised, pixel, c) = normalised;
}

// A warp takes `Groups` × `Strips`. A block has `Teams` teams, each on pixels of its own, whose
// `Shares` warps take turns at the steps. `Stages` steps are in registers or on their way.
template <int Groups, int Strips, int Teams, int Shares, int Stages>
DEVICE void convolve(const Layer& layer) {
  const Tensor &source = layer.source, &result = layer.result;
  const int lane = threadIdx.x % 32, share = threadIdx.x / 32 % Shares;
  const int team = threadIdx.x / 32 / Shares;

  // A layer that doubles is four convolutions, one for each place in a 2 × 2 cell of the result.
  const int phases = layer.doubles ? 4 : 1;
  const int height = result.height >> layer.doubles, width = result.width >> layer.doubles;
  const int pixels = result.batch * height * width;
  const int groups = ceil_div(result.channels, kGroupChannels), group_tiles = groups / Groups;
  const int first_group = blockIdx.x % group_tiles * Groups;
  const int phase = blockIdx.x / group_tiles & (phases - 1);
  const int pixel_tile = blockIdx.x / group_tiles >> 2 * layer.doubles;
  const int first_pixel = (pixel_tile * Teams + team) * Strips * kStripPixels;

  const int tap_chunks = ceil_div(source.channels, kChunkChannels);
  const int steps = ceil_div(layer.size * layer.size * tap_chunks, kStepChunks);
  const int weight_chunks = phases * groups * steps * kGroupChunks;
  const Chunk* const parameters = static_cast<const Chunk*>(layer.parameters);
  const Chunk* const weights =
      parameters + (phase * groups + first_group) * steps * kGroupChunks + lane;
  const Quad* const terms = reinterpret_cast<const Quad*>(parameters + weight_chunks);

  // The layer before may still be running, so this is a free moment to fetch the parameters.
  constexpr int kThreads = 32 * Teams * Shares;
  const int lines = (weight_chunks + 3 * groups * kGroupChannels / 4) / kLineChunks;
  for (int line = blockIdx.x * kThreads + threadIdx.x; line < lines; line += gridDim.x * kThreads)
    prefetch(parameters + line * kLineChunks);

  // This lane's pixel of each strip: its window's start, and which rows and columns are inside.
  const int pitch = source.pitch / kChunkChannels;
  int corner[Strips];
  unsigned inside[Strips];
#pragma unroll
  for (int strip = 0; strip < Strips; ++strip) {
    const unsigned pixel = first_pixel + strip * kStripPixels + lane / 4, row = pixel / width;
    const int top = row % height * layer.stride - layer.padding + phase / 2;
    const int left = pixel % width * layer.stride - layer.padding + phase % 2;
    const int image = row / height;
    const unsigned bits = bits_within(top, layer.size, source.height) |
                          bits_within(left, layer.size, source.width) << 16;
    inside[strip] = image < result.batch ? bits : 0;
    corner[strip] = ((image * source.height + top) * source.width + left) * pitch;
  }

  // A lane's eight channels are not those that mma assigns to it, but the weights are packed alike.
  Chunk filters[Stages][Groups][4] = {}, windows[Stages][Strips];
  const Divisor by_chunks(tap_chunks), by_size(layer.size);
  const auto read_filters = [&](int stage, int step) {
    if (step >= steps) return;  // The old ones then meet zeros.
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      const Chunk* const first = weights + (group * steps + step) * kGroupChunks;
#pragma unroll
      for (int i = 0; i < 4; ++i) filters[stage][group][i] = first[32 * i];
    }
  };
  const auto read_windows = [&](int stage, int step) {
    const int chunk = step * kStepChunks + lane % 4, tap = by_chunks.into(chunk);
    const int dy = by_size.into(tap), dx = tap - dy * layer.size;
    const int move = (dy * source.width + dx) * pitch + chunk - tap * tap_chunks;
    const unsigned needed = 1u << min(dy, 15) | 1u << 16 << dx;
#pragma unroll
    for (int strip = 0; strip < Strips; ++strip) {
      const Chunk* const place = static_cast<const Chunk*>(source.data) + (corner[strip] + move);
      windows[stage][strip] = read_chunk(place, !(needed & ~inside[strip]));
    }
  };

#pragma unroll
  for (int stage = 0; stage < Stages; ++stage) read_filters(stage, share + stage * Shares);
  await_earlier_kernels();
  let_next_kernel_start();
#pragma unroll
  for (int stage = 0; stage < Stages; ++stage) read_windows(stage, share + stage * Shares);

  float sums[Groups][Strips][2][4] = {};
#pragma unroll 1
  for (int step = share; step < steps;) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage, step += Shares) {
#pragma unroll
      for (int i = 0; i < Groups * 4; ++i)
#pragma unroll
        for (int strip = 0; strip < Strips; ++strip) {
          const unsigned* const half = windows[stage][strip].item + i % 4 / 2 * 2;
          multiply(sums[i / 4][strip][i % 2], filters[stage][i / 4][i % 4].item, half[0], half[1]);
        }
      read_filters(stage, step + Stages * Shares);
      read_windows(stage, step + Stages * Shares);
    }
  }

  // A piece is one group, at one of a lane's two pixels of a strip.
  constexpr int kPieces = Groups * Strips * 2;
  const auto own_sums = [&](int piece) {
    const auto& pair = sums[piece % Groups][piece / Groups / 2];
    const int i = piece / Groups % 2;
    return Quad{{pair[0][i], pair[0][i + 2], pair[1][i], pair[1][i + 2]}};
  };
  const auto write = [&](int piece, const Quad& total) {
    const int c = (first_group + piece % Groups) * kGroupChannels + lane / 4 * 4;
    int pixel = first_pixel + piece / Groups / 2 * kStripPixels + lane % 4 * 2 + piece / Groups % 2;
    if (pixel >= pixels || c >= result.pitch) return;
    if (layer.doubles) pixel = 4 * pixel - pixel % width * 2 + phase / 2 * result.width + phase % 2;
    finish(layer, pixel, c, total, terms + c / 4 * 3);
  };
  if constexpr (Shares == 1) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) write(piece, own_sums(piece));
  } else {
    auto* const shared = static_cast<Quad(*)[Shares][kPieces][32]>(shared_memory());
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece)
      shared[team][share][piece][lane] = own_sums(piece);
    __syncthreads();  // Every share is written.
#pragma unroll
    for (int turn = 0; turn < ceil_div(kPieces, Shares); ++turn) {
      const int piece = turn * Shares + share;
      if (piece >= kPieces) return;
      Quad total = {};
#pragma unroll
      for (int other = 0; other < Shares; ++other) {
        const Quad part = shared[team][other][piece][lane];
#pragma unroll
        for (int i = 0; i < 4; ++i) total.item[i] += part.item[i];
      }
      write(piece, total);
    }
  }
}

}  // namespace

// `TILES` of convolution.py.
#define CONVOLUTION(groups, strips, teams, shares, stages)                           \
  extern "C" __global__ void __launch_bounds__(32 * teams * shares)                  \
      convolution_##groups##_##strips##_##teams##_##shares##_##stages(Layer layer) { \
    convolve<groups, strips, teams, shares, stages>(layer);                          \
  }

CONVOLUTION(2, 4, 4, 1, 2)
CONVOLUTION(2, 4, 1, 4, 2)
CONVOLUTION(1, 4, 1, 8, 2)
CONVOLUTION(1, 2, 1, 16, 2)
CONVOLUTION(1, 1, 1, 16, 3)
