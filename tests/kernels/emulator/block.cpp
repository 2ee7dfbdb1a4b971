// The schedule is as hostile as CUDA allows. A lane runs until it needs its warp, and a warp runs
// all the way to the next barrier before another starts, so a missing barrier changes the result.
#include "block.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "ptx.cuh"

Index threadIdx, blockIdx, gridDim;

namespace {

constexpr int kMaxThreads = 512, kStackBytes = 1 << 15;

enum class Stop { barrier, instruction, exit };

struct Fibre {
  ucontext_t context;
  Stop stop;
  const void* site;  // Of the barrier or instruction: all who meet must be at the same one.
  alignas(64) char stack[kStackBytes];
};

Fibre fibres[kMaxThreads];
ucontext_t scheduler;
void* shared;
const std::function<void()>* body;
WarpInstruction pending_instruction;
void* lane_operands[32];

void pause_at(Stop stop, const void* site) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.stop = stop;
  fibre.site = site;
  swapcontext(&fibre.context, &scheduler);
}

void start_thread() {
  (*body)();
  check_copies_landed();
  pause_at(Stop::exit, nullptr);
}

void arrange(int* turns, int count, Order order) {
  static std::minstd_rand random;
  for (int i = 0; i < count; ++i) turns[i] = order == Order::backward ? count - 1 - i : i;
  if (order == Order::shuffled) std::shuffle(turns, turns + count, random);
}

bool stopped_together(const Fibre* group, int count) {
  return std::all_of(group, group + count, [&](const Fibre& fibre) {
    return fibre.stop == group->stop && fibre.site == group->site;
  });
}

void run_warp(int warp, Order order) {
  for (;;) {
    int lanes[32];
    arrange(lanes, 32, order);
    for (int lane : lanes) {
      threadIdx.x = 32 * warp + lane;
      swapcontext(&scheduler, &fibres[threadIdx.x].context);
    }
    require(stopped_together(fibres + 32 * warp, 32), "a warp diverged at a collective operation");
    if (fibres[32 * warp].stop != Stop::instruction) return;
    pending_instruction(lane_operands);
  }
}

}  // namespace

void require(bool condition, const char* complaint) {
  if (condition) return;
  std::fprintf(stderr, "block %u: %s\n", blockIdx.x, complaint);
  std::_Exit(1);
}

void* shared_memory() { return shared; }

void __syncthreads() { pause_at(Stop::barrier, __builtin_return_address(0)); }

void execute_as_warp(WarpInstruction instruction, void* operands) {
  pending_instruction = instruction;
  lane_operands[threadIdx.x % 32] = operands;
  pause_at(Stop::instruction, reinterpret_cast<const void*>(instruction));
}

void run_block(int threads, int shared_bytes, Order order, const std::function<void()>& kernel) {
  require(threads % 32 == 0 && threads <= kMaxThreads, "unsupported block size");
  require(posix_memalign(&shared, 128, shared_bytes) == 0, "out of memory");
  std::memset(shared, kPoison, shared_bytes);
  body = &kernel;
  for (int thread = 0; thread < threads; ++thread) {
    ucontext_t& context = fibres[thread].context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = fibres[thread].stack, .ss_size = kStackBytes};
    makecontext(&context, start_thread, 0);
  }
  do {
    int warps[kMaxThreads / 32];
    arrange(warps, threads / 32, order);
    for (int turn = 0; turn < threads / 32; ++turn) run_warp(warps[turn], order);
    require(stopped_together(fibres, threads), "not every thread reached the same barrier");
  } while (fibres[0].stop != Stop::exit);
  std::free(shared);
}
