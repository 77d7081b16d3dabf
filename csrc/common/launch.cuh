// Kernel launches on a tensor's device, in torch's current stream for that device.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>

#include "common/host_device.h"
#include "common/tensors.h"

// The emulated tests override this key to run the CUDA sources on the CPU.
#ifndef TAR_EXT_GPU_KEY
#define TAR_EXT_GPU_KEY CUDA
#endif

namespace tar_ext {

// Makes the tensor's device current for the lifetime of the launcher.
class Launcher {
 public:
  explicit Launcher(const Tensor& tensor) : device_(tensor.get_device_index()), guard_(device_) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream_));
  }

  int get_sm_count() const { return get_attribute(cudaDevAttrMultiProcessorCount); }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int num_blocks, int block_size,
              Arguments... arguments) const {
    const cudaLaunchConfig_t config = make_config(num_blocks, block_size);
    check_status(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  // Launches a kernel with a grid-stride loop over `num_items`.
  template <class... Parameters, class... Arguments>
  void launch_grid_stride(void (*kernel)(Parameters...), int64_t num_items, int block_size,
                          Arguments... arguments) const {
    constexpr int kBlocksPerSm = 16;
    const int64_t max_blocks = int64_t{kBlocksPerSm} * get_sm_count();
    if (num_items <= 0) return;
    launch(kernel, int(minimum(ceil_div(num_items, block_size), max_blocks)), block_size,
           arguments...);
  }

  // Launches a kernel that uses grid barriers. Returns false if the blocks cannot all be resident,
  // for example when processes share the device.
  template <class... Parameters, class... Arguments>
  bool launch_cooperative(void (*kernel)(Parameters...), int num_blocks, int block_size,
                          Arguments... arguments) const {
    if (!get_attribute(cudaDevAttrCooperativeLaunch)) return false;
    cudaLaunchAttribute cooperative{};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config = make_config(num_blocks, block_size);
    config.attrs = &cooperative;
    config.numAttrs = 1;
    const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...);
    if (status == cudaErrorCooperativeLaunchTooLarge) {
      cudaGetLastError();
      return false;
    }
    check_status(status);
    return true;
  }

 private:
  static void check_status(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // clears the error, which torch would otherwise report at its next launch
    STD_TORCH_CHECK(false, "tar_ext: CUDA error: ", cudaGetErrorString(status));
  }

  int get_attribute(cudaDeviceAttr attribute) const {
    int value = 0;
    check_status(cudaDeviceGetAttribute(&value, attribute, device_));
    return value;
  }

  cudaLaunchConfig_t make_config(int num_blocks, int block_size) const {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(num_blocks);
    config.blockDim = dim3(block_size);
    config.stream = static_cast<cudaStream_t>(stream_);
    return config;
  }

  int device_;
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

}  // namespace tar_ext
