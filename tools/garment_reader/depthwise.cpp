// Both gradients of a depthwise convolution in one pass. Tensors are channels-last, the kernel too.
extern "C" void backward(long batch, long height, long width, long channels, long size, long stride,
                         const float* __restrict input, const float* __restrict kernel,
                         const float* __restrict grad, float* __restrict input_grad,
                         float* __restrict kernel_grad) {
  for (long n = 0; n < batch; ++n)
    for (long row = 0; row < height; row += stride)
      for (long column = 0; column < width; column += stride, grad += channels)
        for (long tap = 0; tap < size * size; ++tap) {
          const long y = row + tap / size - size / 2, x = column + tap % size - size / 2;
          if (y < 0 || y >= height || x < 0 || x >= width) continue;
          const long pixel = ((n * height + y) * width + x) * channels, weight = tap * channels;
          for (long c = 0; c < channels; ++c) {
            input_grad[pixel + c] += grad[c] * kernel[weight + c];
            kernel_grad[weight + c] += grad[c] * input[pixel + c];
          }
        }
}
