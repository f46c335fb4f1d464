// Mirror mode: each peer makes the same call with the same values as this rank.
#pragma once

#include "peers.h"

namespace fakepg {

// The peers of a `planned` rank leave floats unreduced, since N times a stand-in would soon
// overflow. They also admit a receive of an object, whose sender the planner may run as well.
std::shared_ptr<Peers> mirrorPeers(bool planned);

// The storage of a planned tensor. It points at memory that it does not own, and that a call never
// reads or writes: an output with memory gets a stand-in, where the input has none.
c10::Storage storageWithoutMemory(uintptr_t address, size_t bytes, c10::Device device);

}  // namespace fakepg
