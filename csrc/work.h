// The handle that a call returns.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "observer.h"
#include "op.h"

namespace fakepg {

using Future = c10::ivalue::Future;

// Complete from the start. Peers that answer later override how it completes.
class Work : public c10d::Work {
 public:
  Work(const Op& op, int rank, uint64_t sequence);

  bool isCompleted() override { return true; }
  bool isSuccess() const override { return true; }
  bool wait(std::chrono::milliseconds /*timeout*/) override;
  void abort() override {}
  int sourceRank() const override;
  uint64_t getSequencenumber() const override { return sequence_; }
  std::vector<at::Tensor> result() override { return {results_.begin(), results_.end()}; }
  c10::intrusive_ptr<Future> getFuture() override;

  // For the virtual GPU, which waits for a call where the user's code has not.
  virtual bool isCompleteFromTheStart() const { return true; }
  // Blocks until the outputs are in place. If `courteous`, gives false once the world is at rest.
  virtual bool finish(bool /*courteous*/) { return true; }
  // Whether `finish` would return at once, and with no error.
  virtual bool hasSucceeded() { return true; }
  // Of a send. It tells whether a later call has heard from the peer since it posted the receive.
  virtual std::function<bool()> receipt() const { return nullptr; }

  void setSource(int rank) { source_ = rank; }
  // Makes this the Work of a batch that holds `part`.
  void absorb(const Work& part);
  // Makes `report` reach the listeners that saw this call start.
  void follow(const observer::Observed& observed) {
    if (observed.reporter) reporters_.push_back(observed.reporter);
  }
  void report(observer::Event event) const {
    for (const auto& reporter : reporters_) reporter->report(event);
  }

 protected:
  // A pending future for the results, which knows their devices and so orders CUDA streams.
  c10::intrusive_ptr<Future> makeFuture() const;

  c10::SmallVector<at::Tensor, 1> results_;

 private:
  uint64_t sequence_;
  int source_ = -1;
  std::vector<std::shared_ptr<const observer::Reporter>> reporters_;
};

}  // namespace fakepg
