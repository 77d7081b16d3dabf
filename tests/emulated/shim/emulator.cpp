// Runs a kernel's threads as fibers, one at a time, in a seeded order.
//
// A lane runs until its next shuffle, a warp until its next block barrier, and a block until its
// next grid barrier. This is the largest skew that CUDA allows, so a missing barrier changes the
// result.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <semaphore>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

// The emulated device's properties, which emulation.py sets through ctypes.
extern "C" {
int emulator_seed = 0;
int emulator_multiprocessors = 3;
int emulator_resident_blocks = 3;
int emulator_cooperative = 1;
int emulator_max_threads = 1024;
}

namespace {

constexpr int kWarpSize = 32;
constexpr size_t kStackBytes = 128 << 10;

enum class SyncPoint { kNone, kWarp, kBlock, kGrid, kExited };

// The compiler's built-in setjmp, unlike swapcontext, makes no system call.
using JumpBuffer = void* [5];

struct Fiber {
  JumpBuffer resume_point;
  bool is_started = false;
  SyncPoint sync_point = SyncPoint::kNone;
  uint64_t shuffle_value = 0;
};

int num_device_guards = 0;
char current_stream;
cudaError_t last_error = cudaSuccess;
std::mt19937 rng;
const std::function<void()>* running_kernel;
Fiber* running_fiber;
JumpBuffer scheduler;
uint64_t shuffle_values[kWarpSize];

void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s\n", message);
  std::abort();
}

[[gnu::noinline]] void jump(JumpBuffer target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void suspend(SyncPoint sync_point) {
  running_fiber->sync_point = sync_point;
  if (!__builtin_setjmp(running_fiber->resume_point)) jump(scheduler);
}

void run_kernel() {
  (*running_kernel)();
  suspend(SyncPoint::kExited);
}

[[gnu::noinline]] void resume(Fiber& fiber, char* stack) {
  running_fiber = &fiber;
  if (__builtin_setjmp(scheduler)) return;
  if (std::exchange(fiber.is_started, true)) jump(fiber.resume_point);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, run_kernel, 0);
  setcontext(&context);
}

// Calls `run(i)` for each i in [0, count). All calls must stop at the same type of SyncPoint.
template <class Run>
SyncPoint run_in_random_order(int count, const Run& run) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), rng);
  SyncPoint common_sync_point = SyncPoint::kNone;
  for (int i : order) {
    const SyncPoint sync_point = run(i);
    require(common_sync_point == SyncPoint::kNone || sync_point == common_sync_point,
            "not all threads reach a barrier or shuffle");
    common_sync_point = sync_point;
  }
  return common_sync_point;
}

char* get_block_stacks(unsigned block) {
  static std::vector<char*> stacks;
  while (stacks.size() <= block) {
    stacks.push_back(static_cast<char*>(mmap(nullptr, 1024 * kStackBytes, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)));
  }
  return stacks[block];
}

class Block {
 public:
  Block(unsigned index, char* stacks)
      : index_(index), stacks_(stacks), fibers_(blockDim.x), thread_([this] { run_thread(); }) {}

  // Runs up to the next grid barrier, or to the end.
  SyncPoint advance() {
    start_signal_.release();
    stop_signal_.acquire();
    return sync_point_;
  }

 private:
  void run_thread() {
    while (sync_point_ != SyncPoint::kExited) {
      start_signal_.acquire();
      blockIdx = index_;
      do {
        sync_point_ = run_in_random_order(blockDim.x / kWarpSize,
                                          [&](int warp) { return run_warp(warp * kWarpSize); });
      } while (sync_point_ == SyncPoint::kBlock);
      stop_signal_.release();
    }
  }

  SyncPoint run_warp(int first_thread) {
    while (true) {
      const SyncPoint sync_point = run_in_random_order(kWarpSize, [&](int lane) {
        threadIdx = first_thread + lane;
        resume(fibers_[first_thread + lane], stacks_ + (first_thread + lane) * kStackBytes);
        return fibers_[first_thread + lane].sync_point;
      });
      if (sync_point != SyncPoint::kWarp) return sync_point;
      for (int lane = 0; lane < kWarpSize; ++lane)
        shuffle_values[lane] = fibers_[first_thread + lane].shuffle_value;
    }
  }

  unsigned index_;
  char* stacks_;
  std::vector<Fiber> fibers_;
  SyncPoint sync_point_ = SyncPoint::kNone;
  std::counting_semaphore<> start_signal_{0}, stop_signal_{0};
  std::jthread thread_;
};

}  // namespace

cudaError_t emulator::launch(const cudaLaunchConfig_t& config,
                             const std::function<void()>& kernel) {
  require(num_device_guards > 0, "a launch has no device guard");
  require(static_cast<void*>(config.stream) == &current_stream, "a launch is on the wrong stream");
  require(last_error == cudaSuccess, "an earlier CUDA error was not cleared");
  const int num_blocks = config.gridDim.x;
  const int block_size = config.blockDim.x;
  const bool is_cooperative = config.numAttrs > 0 && config.attrs->val.cooperative;
  if (num_blocks < 1 || block_size > emulator_max_threads ||
      (is_cooperative && !emulator_cooperative)) {
    return last_error = cudaErrorInvalidConfiguration;
  }
  if (is_cooperative && num_blocks > emulator_resident_blocks) {
    return last_error = cudaErrorCooperativeLaunchTooLarge;
  }
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  running_kernel = &kernel;
  rng.seed(emulator_seed++);
  if (!is_cooperative) {
    run_in_random_order(num_blocks, [](int block) {
      require(Block(block, get_block_stacks(0)).advance() == SyncPoint::kExited,
              "a grid barrier needs a cooperative launch");
      return SyncPoint::kExited;
    });
    return cudaSuccess;
  }
  std::vector<std::unique_ptr<Block>> grid;
  for (int i = 0; i < num_blocks; ++i)
    grid.push_back(std::make_unique<Block>(i, get_block_stacks(i)));
  while (run_in_random_order(num_blocks, [&](int block) { return grid[block]->advance(); }) ==
         SyncPoint::kGrid) {
  }
  return cudaSuccess;
}

const uint64_t* emulator::exchange_in_warp(unsigned mask, uint64_t value) {
  require(mask == ~0u, "only the full warp mask is supported");
  running_fiber->shuffle_value = value;
  suspend(SyncPoint::kWarp);
  return shuffle_values;
}

void emulator::sync_grid() { suspend(SyncPoint::kGrid); }
void __syncthreads() { suspend(SyncPoint::kBlock); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value =
      attribute == cudaDevAttrCooperativeLaunch ? emulator_cooperative : emulator_multiprocessors;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }

// The build renames torch's functions to these.
extern "C" {
int emulated_get_current_cuda_stream(int, void** stream) {
  *stream = &current_stream;
  return 0;
}
int emulated_create_device_guard(int, void** guard) {
  ++num_device_guards;
  *guard = &num_device_guards;
  return 0;
}
int emulated_delete_device_guard(void*) {
  --num_device_guards;
  return 0;
}
}
