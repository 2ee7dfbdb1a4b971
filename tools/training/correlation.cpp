// Correlation on channels-last FP32 tensors, for training on a CPU.
// `b` and its gradient carry a border of three pixels. CHANNELS is set when compiling.

constexpr long kSpan = 7;
constexpr long kChannels = CHANNELS;

// Calls visit(offset in a, offset in b, offset in the cost volume) for every product.
template <typename Visit>
static void for_each_pair(long batch, long height, long width, Visit visit) {
  const long padded_height = height + kSpan - 1, padded_width = width + kSpan - 1;
  for (long n = 0, pixel = 0; n < batch; ++n)
    for (long y = 0; y < height; ++y)
      for (long x = 0; x < width; ++x, ++pixel)
        for (long dy = 0; dy < kSpan; ++dy)
          for (long dx = 0; dx < kSpan; ++dx) {
            const long other = (n * padded_height + y + dy) * padded_width + x + dx;
            visit(pixel * kChannels, other * kChannels, (pixel * kSpan + dy) * kSpan + dx);
          }
}

extern "C" void forward(long batch, long height, long width, const float* a, const float* b,
                        float* __restrict cost) {
  for_each_pair(batch, height, width, [&](long i, long j, long k) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long c = 0; c < kChannels; ++c) sum += a[i + c] * b[j + c];
    cost[k] = sum * (1.0f / kChannels);
  });
}

extern "C" void backward(long batch, long height, long width, const float* a, const float* b,
                         const float* grad, float* __restrict grad_a, float* __restrict grad_b) {
  for_each_pair(batch, height, width, [&](long i, long j, long k) {
    const float weight = grad[k] * (1.0f / kChannels);
#pragma omp simd
    for (long c = 0; c < kChannels; ++c) {
      grad_a[i + c] += weight * b[j + c];
      grad_b[j + c] += weight * a[i + c];
    }
  });
}
