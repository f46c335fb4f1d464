// The GPUs that this process sees, and which of them is current.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <mutex>

namespace fakepg::device {

inline constexpr int kMostGpus = 127;  // A c10::DeviceIndex is one signed byte.

// Whether this process has virtual GPUs. It never goes back to false.
inline std::atomic<bool> isOn = false;

// Guards every stream, event and allocation. Nothing blocks, takes the GIL or frees a tensor
// under it.
inline std::mutex mutex;

// Gives the process a node of `count` GPUs.
void plugIn(int node, int count);

// From here on, a change of CUDA_VISIBLE_DEVICES has no effect, and a fork cannot use a GPU.
void initialise();
bool isInitialised();
bool isInBadFork();

int gpuCount();
// Equal for two ranks only if they use the same GPU of the same node.
int64_t identityOf(c10::DeviceIndex gpu);

c10::DeviceIndex currentGpu();
void setCurrentGpu(c10::DeviceIndex gpu) noexcept;
// The device's index, or if it has none the current one. Raises as CUDA does if it cannot be used.
c10::DeviceIndex usable(c10::Device device);

inline c10::Device cuda(c10::DeviceIndex gpu) { return {c10::kCUDA, gpu}; }

}  // namespace fakepg::device
