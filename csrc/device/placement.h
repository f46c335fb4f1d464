// Which devices an operator's tensors may be on, with the errors that CUDA's kernels give.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

namespace fakepg::device {

enum class Devices {
  same,     // what torch generates for an operator that does not opt out
  scalars,  // TensorIterator's rule: an input with no dimensions may be on the host
  indices,  // the same, and so may a list of indices
  any,
};

struct Operand {
  const at::Tensor* tensor;
  const c10::Argument* argument;
  bool writes;
};

void checkPlacement(const char* name, Devices rule, c10::ArrayRef<Operand> operands);

}  // namespace fakepg::device
