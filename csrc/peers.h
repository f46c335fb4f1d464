// The rest of a group, as one rank sees it.
#pragma once

#include <memory>
#include <span>

#include "work.h"

namespace fakepg {

class Backend;

class Peers {
 public:
  virtual ~Peers() = default;

  // Throws if these peers cannot answer a call that is otherwise valid.
  virtual void admit(const Backend& group, const Op& op) = 0;

  // Starts an admitted call.
  virtual c10::intrusive_ptr<Work> start(const Backend& group, const Op& op, uint64_t sequence,
                                         const observer::Observed& observed) = 0;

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
