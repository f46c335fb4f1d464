// Reading and writing a tensor's elements in row-major order, whatever its strides.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace fakepg {

// As Python spells it: "float32".
std::string nameOf(at::ScalarType dtype);

// While this lives, operators go unseen by autograd and by Python's dispatch modes, as a real
// backend's writes do: no graph, and no bump of a version counter.
struct BehindTheScenes {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::python_ks};
};

// The byte of its storage at which a tensor that has elements ends.
size_t endInStorage(const at::Tensor& tensor);

// False where the storage has been freed under the tensor, as FSDP does to its parameters.
bool isAllocated(const at::Tensor& tensor);

// True where the elements are `nbytes()` bytes of host memory at `data_ptr()`, in order.
inline bool isPlainMemory(const at::Tensor& tensor) {
  return tensor.is_cpu() && !tensor.is_sparse() && tensor.is_contiguous() && !tensor.is_conj() &&
         !tensor.is_neg();
}

// The CPU has no arithmetic for float8.
inline at::Tensor computable(const at::Tensor& tensor) {
  return at::isFloat8Type(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

// Copies `values`, of the same number of elements and any shape, into `target`.
void assign(const at::Tensor& target, const at::Tensor& values);

}  // namespace fakepg
