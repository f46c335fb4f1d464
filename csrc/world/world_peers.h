// World mode: the peers are real ranks, met in the table.
#pragma once

#include <functional>
#include <map>

#include "../peers.h"
#include "pending_work.h"

namespace fakepg::world {

class WorldPeers final : public Peers {
 public:
  // Runs before each call, with the name of its kind. It may sleep, throw or end the process.
  using Inject = std::function<void(const char*)>;

  // `channel` is equal on the members of one group, and on no others. `members` are their ranks in
  // the world, and `member` is our index among them.
  WorldPeers(std::shared_ptr<Engine> engine, uint64_t channel, std::vector<int> members, int member,
             Inject inject);

  // Waits until every member has created the group, as gloo does.
  void meet(int64_t label);

  // Waits for every call on this process's NCCL communicators, as synchronizing a GPU does.
  static void synchronizeDevice();

  void admit(const Backend& group, const Op& op) override;
  c10::intrusive_ptr<Work> start(const Backend& group, const Op& op, uint64_t sequence,
                                 const observer::Observed& observed) override;
  void beginBatch() override { batching_ = true; }
  c10::intrusive_ptr<Work> endBatch(const Backend& group,
                                    std::span<const c10::intrusive_ptr<Work>> parts) override;
  std::shared_ptr<Peers> split(const std::vector<int>& ranks) override;
  void abort() override;

 private:
  std::shared_ptr<TensorRequest> address(const Op& op, const Transfer& transfer, bool guarded,
                                         int64_t label) const;
  std::shared_ptr<Lane> laneOf(uint64_t communicator);

  const std::shared_ptr<Engine> engine_;
  const uint64_t channel_;
  const std::shared_ptr<const std::vector<int>> members_;
  const int member_;
  const Inject inject_;  // empty for a rank with no fault
  std::atomic<bool> batching_ = false;

  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Lane>> lanes_;
  std::map<uint64_t, int> splits_;  // how often each subgroup has been made
};

}  // namespace fakepg::world
