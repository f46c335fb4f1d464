// Each file in this folder is one run of the compiler. torch's headers take about ten seconds to
// read, so the sources that need them share a few runs.
#include "../backend.cpp"
#include "../checks.cpp"
#include "../communicators.cpp"
#include "../group.cpp"
#include "../mirror.cpp"
#include "../nccl_refusals.cpp"
#include "../stream_work.cpp"
#include "../tensors.cpp"
#include "../work.cpp"
#include "../world/pending_work.cpp"
#include "../world/tensor_request.cpp"
#include "../world/world_peers.cpp"
