// What ProcessGroupNCCL refuses, with the types and the words of its errors.
#pragma once

#include "op.h"

namespace fakepg {

void checkForNccl(const Op& op);

}  // namespace fakepg
