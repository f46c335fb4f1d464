// The Work of a call in world mode.
#pragma once

#include <deque>

#include "../work.h"
#include "tensor_request.h"

namespace fakepg::world {

class PendingWork;

// An NCCL communicator. Its calls run in order, so to wait for one is to wait for all before it.
class Lane {
 public:
  void add(c10::intrusive_ptr<PendingWork> work);
  // The latest undelivered call whose tensors `op` depends on, if any.
  c10::intrusive_ptr<PendingWork> lastConflict(const Op& op);
  // The latest undelivered call on host tensors. After a timeout, torch aborts all of them.
  c10::intrusive_ptr<PendingWork> last();
  // Removes and returns the calls before `work`, and removes `work`.
  std::vector<c10::intrusive_ptr<PendingWork>> takeUpTo(const PendingWork* work);

 private:
  std::mutex mutex_;
  std::deque<c10::intrusive_ptr<PendingWork>> works_;
};

class PendingWork final : public Work {
 public:
  PendingWork(const Op& op, int rank, uint64_t sequence, std::shared_ptr<Engine> engine,
              Requests requests);

  // Until it is submitted a Work is part of an open batch, and there is nothing to wait for.
  void submit(const std::shared_ptr<Lane>& lane);
  // Takes over a part of a batch.
  void adopt(PendingWork& part);

  // Holds the call back until these have finished.
  void startAfter(std::span<const c10::intrusive_ptr<Work>> earlier);

  Kind kind() const { return kind_; }
  uint64_t laneNumber() const { return requests_.empty() ? 0 : requests_[0]->lane; }

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  bool wait(std::chrono::milliseconds timeout) override;
  // On NCCL this orders the caller's stream behind the call, as `wait` does. On gloo it does not.
  void synchronize() override;
  c10::intrusive_ptr<Future> getFuture() override;

  bool isCompleteFromTheStart() const override { return false; }
  bool finish(bool courteous) override;
  bool hasSucceeded() override;
  std::function<bool()> receipt() const override;

 private:
  friend class Lane;

  void await(std::chrono::milliseconds timeout);
  // Completes this call, those before it on its lane, and its future. Every request must have
  // finished.
  void conclude();
  // Writes the outputs and tells the listeners, once. No thread returns before both are done.
  void complete();
  void deliver();
  c10::intrusive_ptr<PendingWork> self();

  const Kind kind_;
  bool isQueued_;  // on the virtual GPU, which keeps its own list of the calls in flight
  const std::chrono::milliseconds timeout_;  // the call's own, for a wait that gives none
  const std::shared_ptr<Engine> engine_;
  Requests requests_;
  std::weak_ptr<Lane> lane_;
  c10::intrusive_ptr<PendingWork> batch_;
  std::atomic<bool> submitted_ = false;
  std::atomic<bool> timedOut_ = false;
  std::mutex completing_;  // never taken with the GIL

  // Guarded by the base class's mutex, as are its `completed_` and `exception_`.
  c10::intrusive_ptr<Future> future_;
  bool futureClaimed_ = false;
};

}  // namespace fakepg::world
