// What one rank can tell is wrong with a call, without hearing from the others.
#pragma once

#include "op.h"

namespace fakepg {

// Throws unless a real backend would accept `op` from `rank` of a group of `size`.
void check(const Op& op, int rank, int size, bool nccl);

}  // namespace fakepg
