// Runs the kernel named on the command line once. Standard input holds a Launch, the kernel's
// arguments, and for each address among them a Placement and the bytes behind it. Those bytes go to
// standard output afterwards.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "block.h"
#include "layer.cuh"

int active_mutant;

namespace {

struct Launch {
  int first_block, blocks, threads, shared_bytes;
  Order order;
  int mutant, argument_bytes, addresses;
};

// Only the last `bytes` of a tensor need exist, which lets a test reach past 32-bit offsets.
struct Placement {
  long long address_at, absent_bytes, bytes, misalignment;
};

// The parameters of `KERNEL`.
struct Usual {
  Tensor first, second, result;
  float option;
  Step step;
};

void read_input(void* target, size_t bytes) {
  require(std::fread(target, 1, bytes, stdin) == bytes, "the request is cut short");
}

}  // namespace

int main(int, char** command) {
  void* const kernel = dlsym(RTLD_DEFAULT, command[1]);
  require(kernel, "no such kernel");
  Launch launch;
  read_input(&launch, sizeof launch);
  active_mutant = launch.mutant;
  gridDim.x = launch.first_block + launch.blocks;

  union {
    Usual usual;
    Layer layer;
  } arguments;
  const bool convolves = std::strstr(command[1], "convolution");
  require(launch.argument_bytes == (convolves ? sizeof(Layer) : sizeof(Usual)), "other arguments");
  read_input(&arguments, launch.argument_bytes);

  std::vector<std::pair<char*, long long>> memory;
  for (int at = 0; at < launch.addresses; ++at) {
    Placement place;
    read_input(&place, sizeof place);
    // The allocation ends where the tensor does, so that AddressSanitizer sees any step past it.
    void* allocation;
    require(posix_memalign(&allocation, 256, place.misalignment + place.bytes) == 0, "no memory");
    std::memset(allocation, kPoison, place.misalignment);
    char* const data = static_cast<char*>(allocation) + place.misalignment;
    read_input(data, place.bytes);
    memory.emplace_back(data, place.bytes);
    char* const address = data - place.absent_bytes;
    std::memcpy(reinterpret_cast<char*>(&arguments) + place.address_at, &address, sizeof address);
  }

  const auto run = [&] {
    if (convolves) return reinterpret_cast<void (*)(Layer)>(kernel)(arguments.layer);
    const auto& [first, second, result, option, step] = arguments.usual;
    reinterpret_cast<void (*)(Tensor, Tensor, Tensor, float, Step)>(kernel)(first, second, result,
                                                                            option, step);
  };
  // Blocks change order too, so that one that writes into another's tile cannot always go first.
  for (int turn = 0; turn < launch.blocks; ++turn) {
    blockIdx.x =
        launch.first_block + (launch.order == Order::forward ? turn : launch.blocks - 1 - turn);
    run_block(launch.threads, launch.shared_bytes, launch.order, run);
  }
  for (const auto& [data, bytes] : memory) std::fwrite(data, 1, bytes, stdout);
}
