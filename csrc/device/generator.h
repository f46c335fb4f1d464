// The GPU's random generators. As on CUDA, the state is a seed and an offset, which DTensor and
// Megatron set by hand. The numbers are not Philox's.
#pragma once

#include <ATen/core/Generator.h>

namespace fakepg::device {

const at::Generator& defaultGenerator(c10::DeviceIndex gpu);
at::Generator newGenerator(c10::DeviceIndex gpu);

// Moves the offset on, and gives a host generator for one kernel. It depends on the state alone.
at::Generator drawFrom(const at::Generator& generator);

}  // namespace fakepg::device
