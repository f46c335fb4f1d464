#include "work.h"

#include <algorithm>

namespace fakepg {
namespace {

c10d::OpType typeOf(const Op& op) {
  using enum c10d::OpType;
  constexpr c10d::OpType types[] = {BROADCAST,      ALLREDUCE, REDUCE, ALLGATHER, GATHER, SCATTER,
                                    REDUCE_SCATTER, ALLTOALL,  SEND,   RECV,      BARRIER};
  return op.anySource ? RECVANYSOURCE : types[static_cast<int>(op.kind)];
}

}  // namespace

Work::Work(const Op& op, int rank, uint64_t sequence)
    : c10d::Work(rank, typeOf(op)), sequence_(sequence) {
  op.appendResults(results_);
}

bool Work::wait(std::chrono::milliseconds /*timeout*/) {
  // Inside allow_inflight_collective_as_graph_input_ctx, torch holds each Work until this call.
  synchronize();
  report(observer::Event::waited);
  return true;
}

int Work::sourceRank() const {
  if (source_ < 0) throw std::runtime_error("only a completed receive has a source rank");
  return source_;
}

c10::intrusive_ptr<Future> Work::getFuture() {
  auto future = makeFuture();
  future->markCompleted(c10::IValue(result()));
  return future;
}

void Work::absorb(const Work& part) {
  opType_ = c10d::OpType::COALESCED;
  results_.append(part.results_);
  reporters_.insert(reporters_.end(), part.reporters_.begin(), part.reporters_.end());
}

c10::intrusive_ptr<Future> Work::makeFuture() const {
  std::vector<c10::Device> devices;
  for (const at::Tensor& tensor : results_) {
    if (!tensor.is_cpu() && std::ranges::find(devices, tensor.device()) == devices.end()) {
      devices.push_back(tensor.device());
    }
  }
  return c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
}

}  // namespace fakepg
