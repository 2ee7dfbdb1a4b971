// Runs the kernel named on the command line once. Standard input holds a Launch, then a Placement,
// a Tensor and the bytes of each tensor: three, or five with a step. The bytes of the result, and
// of a step's flow, go to standard output.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "block.h"
#include "tensor.cuh"

int active_mutant;

namespace {

struct Launch {
  int first_block, blocks, threads, shared_bytes;
  Order order;
  int mutant, tensors, offset_is_half;
  float option;
};

// Only the last `bytes` of a tensor need exist, which lets a test reach past 32-bit offsets.
struct Placement {
  long long absent_bytes, bytes, misalignment;
};

void read_input(void* target, size_t bytes) {
  require(std::fread(target, 1, bytes, stdin) == bytes, "the request is cut short");
}

}  // namespace

int main(int, char** arguments) {
  using Kernel = void (*)(Tensor, Tensor, Tensor, float, Step);
  const auto kernel = reinterpret_cast<Kernel>(dlsym(RTLD_DEFAULT, arguments[1]));
  require(kernel, "no such kernel");
  Launch launch;
  read_input(&launch, sizeof launch);
  active_mutant = launch.mutant;

  Tensor tensors[5] = {};
  Placement places[5];
  for (int at = 0; at < launch.tensors; ++at) {
    Tensor& tensor = tensors[at];
    Placement& place = places[at];
    read_input(&place, sizeof place);
    read_input(&tensor, sizeof tensor);
    // The allocation ends where the tensor does, so that AddressSanitizer sees any step past it.
    void* allocation;
    require(posix_memalign(&allocation, 256, place.misalignment + place.bytes) == 0, "no memory");
    std::memset(allocation, kPoison, place.misalignment);
    char* const data = static_cast<char*>(allocation) + place.misalignment;
    read_input(data, place.bytes);
    tensor.data = data - place.absent_bytes;
  }
  const Step step = {tensors[3], tensors[4], launch.offset_is_half};

  // Blocks change order too, so that one that writes into another's tile cannot always go first.
  for (int turn = 0; turn < launch.blocks; ++turn) {
    blockIdx.x =
        launch.first_block + (launch.order == Order::forward ? turn : launch.blocks - 1 - turn);
    run_block(launch.threads, launch.shared_bytes, launch.order,
              [&] { kernel(tensors[0], tensors[1], tensors[2], launch.option, step); });
  }
  for (int at = 2; at < launch.tensors; at += 2)
    std::fwrite(static_cast<char*>(tensors[at].data) + places[at].absent_bytes, 1, places[at].bytes,
                stdout);
}
