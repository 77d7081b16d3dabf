// The subset of the CUDA runtime and language that csrc/ uses, for the host compiler.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Each block runs on a separate OS thread, and its CUDA threads are fibers of that thread.
#define __shared__ static thread_local

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorCooperativeLaunchTooLarge };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrCooperativeLaunch };
enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative = 2 };
using cudaStream_t = struct Stream*;

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& kernel);
// Synchronizes the warp, and returns the `value` of each of its 32 lane_values.
const uint64_t* exchange_in_warp(unsigned mask, uint64_t value);
void sync_grid();

}  // namespace emulator

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
void __syncthreads();

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return emulator::launch(*config, [=] { kernel(arguments...); });
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int offset) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  const uint64_t* lane_values = emulator::exchange_in_warp(mask, bits);
  std::memcpy(&value, &lane_values[(threadIdx.x ^ offset) % 32], sizeof(T));
  return value;
}

inline unsigned __ballot_sync(unsigned mask, bool flag) {
  const uint64_t* lane_values = emulator::exchange_in_warp(mask, flag);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(lane_values[lane]) << lane;
  return ballot;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// Needs no atomic instruction, because only one fiber runs at a time.
inline int atomicExch(int* address, int value) {
  const int old_value = *address;
  *address = value;
  return old_value;
}
