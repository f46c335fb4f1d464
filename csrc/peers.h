// The rest of a group, as one rank sees it.
#pragma once

#include <memory>
#include <span>

#include "work.h"

namespace fakepg {

class Backend;

// How a call on the virtual GPU was queued.
struct Queued {
  uint64_t communicator;
  std::vector<c10::intrusive_ptr<Work>> after = {};  // what it cannot start before
};

class Peers {
 public:
  // In place of a call's number: the user's call that makes the group.
  static constexpr int64_t kGroupCreation = -2;

  virtual ~Peers() = default;

  // Throws if these peers cannot answer a call that is otherwise valid.
  virtual void admit(const Backend& group, const Op& op) = 0;

  // Starts an admitted call.
  virtual c10::intrusive_ptr<Work> start(const Backend& group, const Op& op, uint64_t sequence,
                                         const observer::Observed& observed) = 0;

  // Waits until the whole group, or one peer, makes this NCCL communicator too. Gives their GPUs.
  virtual std::vector<int64_t> connect(uint64_t /*communicator*/, std::optional<int> /*peer*/,
                                       int64_t /*gpu*/, int64_t /*call*/) {
    return {};
  }
  // Waits until every member has come to make a group: this one, or one that is split from it.
  virtual void meet() {}

  // The calls started between these two form a batch, with one Work.
  virtual void beginBatch() {}
  virtual c10::intrusive_ptr<Work> endBatch(const Backend& group,
                                            std::span<const c10::intrusive_ptr<Work>> parts) = 0;

  // The peers of a subgroup, given as ranks of this group.
  virtual std::shared_ptr<Peers> split(const std::vector<int>& ranks) = 0;

  // Ends the group's pending calls with an error.
  virtual void abort() {}
};

}  // namespace fakepg
