// One thread block on the CPU, with a fibre for each thread.
#pragma once

#include <functional>

// Fresh memory is filled with this byte, which makes a NaN in FP16 and in FP32.
constexpr int kPoison = 0xff;

// In which order warps, and the lanes of each, get their turn.
enum class Order : int { forward, backward, shuffled };

void run_block(int threads, int shared_bytes, Order order, const std::function<void()>& kernel);

// Waits for the warp's other lanes. Then `instruction` runs once, on all 32 lanes' operands.
using WarpInstruction = void (*)(void* const* operands);
void execute_as_warp(WarpInstruction instruction, void* operands);

// Defined with the instructions: fails if a thread's asynchronous copies are still under way.
void check_copies_landed();

void require(bool condition, const char* complaint);
