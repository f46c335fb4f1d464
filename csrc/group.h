// The process group around a Backend.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace fakepg {

// The group that torch makes around a third-party backend calls itself "custom" and, before torch
// 2.14, refuses to give sequence numbers. This one does neither. Its class is not bound to Python,
// where its type is therefore exactly ProcessGroup, as batch_isend_irecv and torch.compile require.
//
// It has a backend for host tensors and one for a GPU's. They may be the same, and one may be null.
c10::intrusive_ptr<c10d::ProcessGroup> makeGroup(c10::intrusive_ptr<c10d::Store> store,
                                                 const c10::intrusive_ptr<c10d::Backend>& host,
                                                 const c10::intrusive_ptr<c10d::Backend>& gpu);

}  // namespace fakepg
