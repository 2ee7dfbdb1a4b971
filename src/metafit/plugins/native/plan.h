// Which kernel runs, on how many blocks: plan.py, in C++. A test holds the two to the same answers.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "kernel_table.h"  // Written from plan.py by build.py.

namespace metafit {

enum class Operation { kCorrelation, kWarp, kComposeFlow, kComposeWarp };

// N × C × H × W. Planar if `pitch` is 0; otherwise channels-last, `pitch` elements to a pixel.
struct Operand {
  const void* data;
  int batch, channels, height, width, pitch;
  bool half;

  bool is_vectorised() const {
    return pitch > 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0 && pitch % (half ? 8 : 4) == 0;
  }
};

struct Kernel {
  std::string_view name;
  int threads, shared_bytes, tile_channels, tile_rows, tile_columns;

  int64_t blocks(const Operand& result) const {
    const auto tiles = [](int extent, int step) { return step ? (extent + step - 1) / step : 1; };
    return int64_t{result.batch} *
           tiles(result.pitch ? result.pitch : result.channels, tile_channels) *
           tiles(result.height, tile_rows) * tiles(result.width, tile_columns);
  }
};

#define METAFIT_ROW(name, ...) {#name, __VA_ARGS__},
inline constexpr Kernel kKernels[] = {METAFIT_KERNELS(METAFIT_ROW)};
#undef METAFIT_ROW

#define METAFIT_INDEX(name, ...) k_##name,
enum KernelIndex { METAFIT_KERNELS(METAFIT_INDEX) };
#undef METAFIT_INDEX

// The largest tile that gives half the multiprocessors a block, or else the smallest.
inline KernelIndex choose(Operation operation, const Operand& first, const Operand& second,
                          const Operand& result, int multiprocessors) {
  if (operation == Operation::kComposeFlow)
    return second.half ? k_compose_flow_f16 : k_compose_flow_f32;
  const bool in_vectors = first.is_vectorised() && result.is_vectorised();
  if (operation == Operation::kComposeWarp) {
    if (in_vectors) return first.half ? k_compose_warp_vector_f16 : k_compose_warp_vector_f32;
    return first.half ? k_compose_warp_scalar_f16 : k_compose_warp_scalar_f32;
  }
  if (operation == Operation::kWarp) {
    if (in_vectors) return first.half ? k_warp_vector_f16 : k_warp_vector_f32;
    return first.half ? k_warp_scalar_f16 : k_warp_scalar_f32;
  }
  const auto by_size = [&](std::initializer_list<KernelIndex> largest_first) {
    for (const KernelIndex index : largest_first)
      if (2 * kKernels[index].blocks(result) >= multiprocessors) return index;
    return largest_first.end()[-1];
  };
  if (!first.half)
    return by_size({k_correlation_large_f32, k_correlation_medium_f32, k_correlation_small_f32});
  if (first.is_vectorised() && second.is_vectorised() && first.channels % 8 == 0)
    return by_size({k_correlation_mma_large, k_correlation_mma_medium, k_correlation_mma_small,
                    k_correlation_mma_tiny});
  return by_size({k_correlation_large_f16, k_correlation_medium_f16, k_correlation_small_f16});
}

}  // namespace metafit
