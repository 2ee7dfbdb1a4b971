// The convolution kernels' argument.
#pragma once

#include "tensor.cuh"

// `LayerArgument` of convolution.py. The tensors are channels-last, with pixels on 16 bytes.
struct Layer {
  Tensor source, residual, result, normalised;  // The second and the last may have no data.
  const void* parameters;                       // As `pack` in convolution.py lays them out.
  int size, stride, padding, doubles;
  float slope, normalised_slope;
};
