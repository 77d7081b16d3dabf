// Checked access to tensors through torch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace tar_ext {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

// The largest node or edge count that 32-bit offsets support. Equals MAX_SIZE in Python.
constexpr int64_t kMaxSize = 1'000'000'000;

template <class T>
constexpr ScalarType kDtypeOf = torch::headeronly::CppTypeToScalarType<T>::value;

template <class T>
bool has_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == kDtypeOf<T>;
}

// Validates the arguments of one operator call. Every error names the operator and the argument.
// An absent optional tensor passes every check, and its pointer is null.
class ArgumentChecker {
 public:
  // All tensors must be on the device of `device_ref`, which must outlive the checker.
  ArgumentChecker(const char* op_name, const Tensor& device_ref)
      : op_name_(op_name), device_ref_(device_ref) {}

  const Tensor& device_ref() const { return device_ref_; }

  // Returns the data of `tensor`, which must be contiguous and have dtype T.
  template <class T>
  const T* data_ptr(const Tensor& tensor, const char* name) const {
    check_tensor(tensor, name, kDtypeOf<T>);
    return static_cast<const T*>(tensor.const_data_ptr());
  }

  template <class T>
  const T* data_ptr(const OptionalTensor& tensor, const char* name) const {
    return tensor ? data_ptr<T>(*tensor, name) : nullptr;
  }

  template <class T>
  T* mutable_data_ptr(const OptionalTensor& tensor, const char* name) const {
    return static_cast<T*>(mutable_data_ptr(tensor, name, kDtypeOf<T>));
  }

  // For tensors whose dtype is known only at run time.
  const void* data_ptr(const OptionalTensor& tensor, const char* name, ScalarType dtype) const {
    if (!tensor) return nullptr;
    check_tensor(*tensor, name, dtype);
    return tensor->const_data_ptr();
  }

  void* mutable_data_ptr(const OptionalTensor& tensor, const char* name, ScalarType dtype) const {
    if (!tensor) return nullptr;
    check_tensor(*tensor, name, dtype);
    return tensor->mutable_data_ptr();
  }

  void check_numel(const OptionalTensor& tensor, const char* name, int64_t expected) const {
    if (tensor && tensor->numel() != expected) {
      fail_mismatch(name, ".numel()", expected, tensor->numel());
    }
  }

  void check_dim(const Tensor& tensor, const char* name, int64_t expected) const {
    if (tensor.dim() != expected) fail_mismatch(name, ".dim()", expected, tensor.dim());
  }

  void check_equal(int64_t value, const char* name, int64_t expected) const {
    if (value != expected) fail_mismatch(name, "", expected, value);
  }

  // Both bounds are inclusive.
  void check_range(int64_t value, const char* name, int64_t min_value, int64_t max_value) const {
    if (value < min_value || value > max_value) fail_range(name, min_value, max_value, value);
  }

  void check(bool condition, const char* message) const {
    if (!condition) fail(message);
  }

  // Raises RuntimeError in Python.
  [[noreturn]] void fail(const std::string& message) const {
    throw std::runtime_error(std::string("tar_ext::") + op_name_ + ": " + message);
  }

 private:
  void check_tensor(const Tensor& tensor, const char* name, ScalarType dtype) const {
    if (tensor.scalar_type() != dtype || !tensor.is_contiguous() ||
        tensor.get_device_index() != device_ref_.get_device_index()) {
      fail_tensor(tensor, name, dtype);
    }
  }

  [[noreturn]] void fail_tensor(const Tensor& tensor, const char* name, ScalarType dtype) const {
    fail(std::string("expected ") + name + " to be a contiguous " + format_dtype(dtype) +
         " tensor on " + format_device(device_ref_) + ", but got a " +
         (tensor.is_contiguous() ? "contiguous " : "non-contiguous ") +
         format_dtype(tensor.scalar_type()) + " tensor on " + format_device(tensor));
  }

  [[noreturn]] void fail_mismatch(const char* name, const char* suffix, int64_t expected,
                                  int64_t actual) const {
    fail(std::string("expected ") + name + suffix + " to be " + std::to_string(expected) +
         ", but got " + std::to_string(actual));
  }

  [[noreturn]] void fail_range(const char* name, int64_t min_value, int64_t max_value,
                               int64_t actual) const {
    fail(std::string("expected ") + name + " to be in [" + std::to_string(min_value) + ", " +
         std::to_string(max_value) + "], but got " + std::to_string(actual));
  }

  static const char* format_dtype(ScalarType dtype) {
    if (dtype == ScalarType::Bool) return "bool";
    if (dtype == ScalarType::Int) return "int32";
    if (dtype == ScalarType::Long) return "int64";
    if (dtype == ScalarType::Half) return "float16";
    if (dtype == ScalarType::BFloat16) return "bfloat16";
    if (dtype == ScalarType::Float) return "float32";
    if (dtype == ScalarType::Double) return "float64";
    return torch::headeronly::toString(dtype);
  }

  // The operators are registered for the CPU and CUDA dispatch keys only.
  static std::string format_device(const Tensor& tensor) {
    return tensor.is_cuda() ? "cuda:" + std::to_string(tensor.get_device_index()) : "cpu";
  }

  const char* op_name_;
  const Tensor& device_ref_;
};

// Calls `run` with a zero of type double if `tensor` is float64, and of type float otherwise.
template <class Run>
auto dispatch_floating_type(const Tensor& tensor, const Run& run) {
  return has_dtype<double>(tensor) ? run(0.0) : run(0.f);
}

// Uninitialized memory from torch's allocator, on the device of `device_ref`. Structures are stored
// in a uint8 tensor.
template <class T>
class Array {
 public:
  Array(int64_t size, const Tensor& device_ref)
      : tensor_(allocate(size, device_ref)), data_(static_cast<T*>(tensor_.mutable_data_ptr())) {}

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }
  const Tensor& tensor() const { return tensor_; }

 private:
  static Tensor allocate(int64_t size, const Tensor& device_ref) {
    using storage_t = std::conditional_t<std::is_arithmetic_v<T>, T, uint8_t>;
    namespace abi = torch::stable::detail;
    const int64_t numel = size * int64_t{sizeof(T) / sizeof(storage_t)};
    const int64_t stride = 1;
    const auto dtype = abi::to<int32_t>(abi::from(kDtypeOf<storage_t>));
    int32_t device_type = 0;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(device_ref.get(), &device_type));
    // Bypasses the dispatcher, whose lookup by operator name is measurable on small graphs.
    AtenTensorHandle handle = nullptr;
    const auto status = aoti_torch_empty_strided(1, &numel, &stride, dtype, device_type,
                                                 device_ref.get_device_index(), &handle);
    STD_TORCH_CHECK(status == 0, "tar_ext: out of memory allocating ", size * sizeof(T), " bytes");
    return Tensor(handle);
  }

  Tensor tensor_;
  T* data_;
};

}  // namespace tar_ext
