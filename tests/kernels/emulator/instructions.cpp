// mma, ldmatrix and cp.async, as the PTX ISA describes them.
#include <cstdint>
#include <cstring>

#include "block.h"
#include "ptx.cuh"

namespace {

std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

struct MmaOperands {
  float* sum;
  Half a[8], b[4];
};

// A lane is in group lane / 4, at place lane % 4. Elements are numbered from a register's low half.
template <int K>
__attribute__((no_sanitize("address", "undefined"))) void mma(void* const* operands) {
  float a[16][K], b[K][8];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& mine = *static_cast<MmaOperands*>(operands[lane]);
    const int group = lane / 4, place = lane % 4;
    for (int i = 0; i < K / 2; ++i)
      a[group + i / 2 % 2 * 8][place * 2 + i % 2 + i / 4 * 8] = mine.a[i].value;
    for (int i = 0; i < K / 4; ++i) b[place * 2 + i % 2 + i / 2 * 8][group] = mine.b[i].value;
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      float& sum = static_cast<MmaOperands*>(operands[lane])->sum[i];
      for (int k = 0; k < K; ++k) sum += a[row][k] * b[k][column];
    }
}

template <int K>
void issue_mma(float* sum, const unsigned (&a)[K / 4], const unsigned (&b)[K / 8]) {
  MmaOperands operands = {sum};
  std::memcpy(operands.a, a, sizeof a);
  std::memcpy(operands.b, b, sizeof b);
  execute_as_warp(mma<K>, &operands);
}

struct LdmatrixOperands {
  unsigned* fragment;
  const void* row;
};

void ldmatrix(void* const* operands) {
  const auto of = [&](int lane) { return *static_cast<LdmatrixOperands*>(operands[lane]); };
  for (int matrix = 0; matrix < 4; ++matrix) {
    unsigned bank_groups = 0;
    for (int row = 0; row < 8; ++row) {
      const auto* source = static_cast<const char*>(of(8 * matrix + row).row);
      require(address(source) % 16 == 0, "ldmatrix of a misaligned row");
      bank_groups |= 1u << address(source) / 16 % 8;
      for (int place = 0; place < 4; ++place)
        std::memcpy(of(4 * row + place).fragment + matrix, source + 4 * place, 4);
    }
    require(bank_groups == 0xff, "ldmatrix with a bank conflict");
  }
}

// A copy may land at any time between its start and the wait. Both extremes are modelled at once:
// the target is spoilt at the start, and the data arrive only with the wait.
struct Copy {
  void* target;
  const void* source;  // Null for zeros.
  int group;
};

struct Copies {
  static constexpr int kCapacity = 64;
  Copy queue[kCapacity];
  int started, landed, commits;
} copies[1024];

}  // namespace

void mma_m16n8k8(float (&sum)[4], unsigned a0, unsigned a1, unsigned b0) {
  issue_mma<8>(sum, {a0, a1}, {b0});
}

void mma_m16n8k16(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  issue_mma<16>(sum, a, {b0, b1});
}

void ldmatrix_x4(unsigned (&fragment)[4], const void* row) {
  LdmatrixOperands operands = {fragment, row};
  execute_as_warp(ldmatrix, &operands);
}

void cp_async_16(void* target, const void* source, bool present) {
  require(address(target) % 16 == 0 && address(source) % 16 == 0, "misaligned cp.async");
  Copies& mine = copies[threadIdx.x];
  require(mine.started - mine.landed < Copies::kCapacity, "too many copies under way");
  std::memset(target, kPoison, 16);
  mine.queue[mine.started++ % Copies::kCapacity] = {target, present ? source : nullptr,
                                                    mine.commits};
}

void cp_async_commit() { ++copies[threadIdx.x].commits; }

void cp_async_wait_group(int pending) {
  constexpr char kZeros[16] = {};
  for (Copies& mine = copies[threadIdx.x]; mine.landed < mine.started; ++mine.landed) {
    const Copy& copy = mine.queue[mine.landed % Copies::kCapacity];
    if (copy.group >= mine.commits - pending) break;
    std::memcpy(copy.target, copy.source ? copy.source : kZeros, 16);
  }
}

void check_copies_landed() {
  const Copies& mine = copies[threadIdx.x];
  require(mine.landed == mine.started, "a thread ended with copies under way");
}
