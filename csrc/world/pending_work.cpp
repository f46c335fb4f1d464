#include "pending_work.h"

#include "../device/gpus.h"
#include "../observer.h"
#include "../tensors.h"

namespace fakepg::world {
namespace {

TensorRequest& withTensors(const std::shared_ptr<Request>& request) {
  return static_cast<TensorRequest&>(*request);
}

}  // namespace

void Lane::add(c10::intrusive_ptr<PendingWork> work) {
  const std::lock_guard lock(mutex_);
  works_.push_back(std::move(work));
}

c10::intrusive_ptr<PendingWork> Lane::lastConflict(const Op& op) {
  const std::lock_guard lock(mutex_);
  for (auto work = works_.rbegin(); work != works_.rend(); ++work) {
    const auto conflicts = [&](const auto& request) {
      return withTensors(request).conflictsWith(op);
    };
    if (std::ranges::any_of((*work)->requests_, conflicts)) return *work;
  }
  return nullptr;
}

c10::intrusive_ptr<PendingWork> Lane::last() {
  const std::lock_guard lock(mutex_);
  c10::intrusive_ptr<PendingWork> last;
  for (const auto& work : works_) {
    if (work->timedOut_) return nullptr;
    if (!work->isQueued_) last = work;
  }
  return last;
}

std::vector<c10::intrusive_ptr<PendingWork>> Lane::takeUpTo(const PendingWork* work) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(works_, work, &c10::intrusive_ptr<PendingWork>::get);
  if (found == works_.end()) return {};
  std::vector<c10::intrusive_ptr<PendingWork>> earlier(works_.begin(), found);
  works_.erase(works_.begin(), found + 1);
  return earlier;
}

PendingWork::PendingWork(const Op& op, int rank, uint64_t sequence, std::shared_ptr<Engine> engine,
                         Requests requests)
    : Work(op, rank, sequence),
      kind_(op.kind),
      isQueued_(op.queued),
      timeout_(op.timeout),
      engine_(std::move(engine)),
      requests_(std::move(requests)) {}

c10::intrusive_ptr<PendingWork> PendingWork::self() {
  return c10::intrusive_ptr<PendingWork>::unsafe_reclaim_from_nonowning(this);
}

void PendingWork::submit(const std::shared_ptr<Lane>& lane) {
  lane_ = lane;
  if (lane) lane->add(self());
  engine_->submit(requests_);
  submitted_ = true;
}

void PendingWork::adopt(PendingWork& part) {
  absorb(part);
  requests_.insert(requests_.end(), part.requests_.begin(), part.requests_.end());
  isQueued_ |= part.isQueued_;
  part.batch_ = self();
}

void PendingWork::startAfter(std::span<const c10::intrusive_ptr<Work>> earlier) {
  Requests after;
  for (const auto& each : earlier) {
    const auto& work = static_cast<const PendingWork&>(*each);
    // Its own lane keeps its order already, and the calls of an open batch start together.
    if (work.laneNumber() == laneNumber() || !(work.submitted_ || work.batch_)) continue;
    after.insert(after.end(), work.requests_.begin(), work.requests_.end());
  }
  for (const auto& request : requests_) request->after = after;
}

bool PendingWork::finish(bool courteous) {
  if (!submitted_) return batch_ && batch_->finish(courteous);
  const observer::WithoutGil released;
  if (courteous && !engine_->wait(requests_, {.courteous = true})) return false;
  await(kNoTimeout);
  return true;
}

bool PendingWork::hasSucceeded() {
  if (!submitted_) return batch_ && batch_->hasSucceeded();
  return engine_->haveSucceeded(requests_);
}

std::function<bool()> PendingWork::receipt() const {
  if (!engine_->haveSucceeded(requests_)) return nullptr;
  const Participant& send = requests_[0]->participant;
  return [engine = engine_, peer = send.offer.peer, metAt = send.metAt()] {
    return engine->lastHeardFrom(peer) > metAt;
  };
}

bool PendingWork::isCompleted() {
  if (!submitted_) return batch_ && batch_->isCompleted();
  const observer::WithoutGil released;
  if (!engine_->poll(requests_)) return false;
  conclude();
  return true;
}

bool PendingWork::wait(std::chrono::milliseconds timeout) {
  if (!submitted_) return batch_ ? batch_->wait(timeout) : true;
  const observer::WithoutGil released;
  await(timeout);
  report(observer::Event::waited);
  return true;
}

void PendingWork::await(std::chrono::milliseconds timeout) {
  Patience patience;
  if (timeout <= kNoTimeout) timeout = timeout_;
  if (timeout > kNoTimeout) {
    constexpr std::chrono::milliseconds kLongest = std::chrono::years(100);
    patience.deadline = system::Clock::now() + std::min(timeout, kLongest);
  }
  if (!engine_->wait(requests_, patience)) {
    if (const std::vector<int> absent = engine_->needs(requests_); !absent.empty()) {
      timedOut_ = true;
      const size_t shown = std::min<size_t>(absent.size(), 8);
      refuse(kind_, "timed out, with a limit of ", timeout.count(), " ms, waiting for rank",
             absent.size() > 1 ? "s " : " ", c10::Join(", ", c10::ArrayRef(absent).slice(0, shown)),
             shown < absent.size() ? ", ..." : "");
    }
    engine_->wait(requests_, {});  // It has finished just now, or waits only for this rank.
  }
  conclude();
  Work::synchronize();
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
}

void PendingWork::synchronize() {
  if (std::ranges::any_of(requests_, [](const auto& request) { return request->lane != 0; })) {
    wait(kNoTimeout);
  } else {
    Work::synchronize();
  }
}

c10::intrusive_ptr<Future> PendingWork::getFuture() {
  if (!submitted_) {
    if (batch_) return batch_->getFuture();
    refuse(kind_, "a call in an open batch has no future. Take the batch's");
  }
  const observer::WithoutGil released;
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const auto future = future_ = makeFuture();
  const bool delivered = completed_;
  lock.unlock();

  // DDP's hooks make further calls from a future's callbacks. On NCCL those run at once, in program
  // order. On another thread they would race with backward, in a different order on each rank.
  const bool inHook = kind_ != Kind::send && kind_ != Kind::recv &&
                      (observer::inBackward() || Engine::onCallbackThread());
  if (delivered || (inHook && engine_->wait(requests_, {.courteous = true}))) {
    conclude();
  } else {
    engine_->watch(requests_, [work = self()] { work->conclude(); });
  }
  return future;
}

void PendingWork::conclude() {
  if (const auto lane = lane_.lock()) {
    for (const auto& earlier : lane->takeUpTo(this)) {
      earlier->conclude();
      // Its own Work may never be looked at.
      const std::exception_ptr error = earlier->exception();
      const std::lock_guard lock(mutex_);
      if (!exception_) exception_ = error;
    }
  }
  complete();
  std::unique_lock lock(mutex_);
  if (!future_) return;
  const bool claimed = std::exchange(futureClaimed_, true);
  const std::exception_ptr error = exception_;
  lock.unlock();
  if (claimed) {
    future_->wait();
  } else if (error) {
    if (std::ranges::any_of(requests_, [](const auto& each) { return each->lostRank >= 0; })) {
      engine_->desertionInFuture = true;
    }
    future_->setError(error);
  } else {
    future_->markCompleted(c10::IValue(result()));
  }
}

void PendingWork::complete() {
  const std::lock_guard once(completing_);
  try {
    {
      const std::lock_guard lock(mutex_);
      if (std::exchange(completed_, true)) return;
      deliver();
    }
    report(observer::Event::completed);
  } catch (const std::exception&) {
    const std::lock_guard lock(mutex_);
    exception_ = std::current_exception();
  }
}

void PendingWork::deliver() {
  const BehindTheScenes unseen;
  for (const auto& request : requests_) {
    if (request->lostRank >= 0)
      observer::raiseDesertion(c10::str(nameOf(kind_), ": ", request->error));
    if (!request->error.empty()) refuse(kind_, request->error);
    if (!withTensors(request).isUntouched()) {
      refuse(kind_, "a tensor of the call at ", observer::placeOf(request->label),
             " was written or freed before the call's wait. On NCCL that races with the transfer. "
             "Wait first, or pass a clone");
    }
  }
  for (const auto& request : requests_) {
    withTensors(request).deliver();
    // The root of a broadcast, say, can finish before the others have come.
    const bool needsAll = kind_ != Kind::send && kind_ != Kind::recv && !Op{kind_}.hasRoot();
    if (device::isOn && (needsAll || request->participant.offer.role == Offer::Role::receive)) {
      engine_->hear(request->participant);
    }
  }
  if (kind_ == Kind::recv && !requests_.empty()) {
    const Participant& participant = requests_[0]->participant;
    const std::vector<int>& members = *participant.offer.members;
    setSource(std::ranges::find(members, participant.source()) - members.begin());
  }
}

}  // namespace fakepg::world
