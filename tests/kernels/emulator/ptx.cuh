// Takes the place of the kernels' ptx.cuh, and of what CUDA C++ has built in, under g++.
#pragma once

#define DEVICE inline
#define __device__
#define __host__
#define __global__
#define __launch_bounds__(...)
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define floorf __builtin_floorf

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;
extern int active_mutant;

inline int min(int a, int b) { return a < b ? a : b; }

struct Half {
  _Float16 value;
};
inline float to_float(Half value) { return value.value; }
inline Half to_half(float value) { return {static_cast<_Float16>(value)}; }

inline void prefetch(const void* address) { *static_cast<const volatile char*>(address); }
inline void await_earlier_kernels() {}
inline void let_next_kernel_start() {}

void __syncthreads();
void* shared_memory();
void ldmatrix_x4(unsigned (&fragment)[4], const void* row);
void mma_m16n8k8(float (&sum)[4], unsigned a0, unsigned a1, unsigned b0);

#if __CUDA_ARCH__ >= 800
void mma_m16n8k16(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void cp_async_16(void* target, const void* source, bool present);
void cp_async_commit();
void cp_async_wait_group(int pending);
template <int Pending>
void cp_async_wait() {
  cp_async_wait_group(Pending);
}
#endif
