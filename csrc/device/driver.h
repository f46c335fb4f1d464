// What torch's C++ asks of CUDA: devices, streams, events, allocators, generators and timers.
#pragma once

#include <functional>

namespace fakepg::device {

// Takes the place of CUDA for the rest of the process. `whileEmpty` runs while there is no GPU.
void switchOn(int node, int gpus, const std::function<void()>& whileEmpty);

// What else synchronizing a GPU waits for.
inline void (*onSynchronize)() = nullptr;

}  // namespace fakepg::device
