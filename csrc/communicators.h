// A group's NCCL communicators, made when and as ProcessGroupNCCL makes them.
//
// A group has one for each GPU on which it is used. Unless the group is bound to a GPU, a send or a
// receive outside a batch has one for its pair of ranks. Making one blocks the host until all of
// its ranks have come. Each has a stream, on which its calls run in order.
#pragma once

#include <c10/core/Stream.h>

#include <map>
#include <mutex>

#include "peers.h"

namespace fakepg {

struct Communicator {
  uint64_t id;  // equal on its ranks. The group's first is 0
  c10::Stream stream;
};

class Communicators {
 public:
  Communicators(const Backend& group, Peers& peers) : group_(group), peers_(peers) {}

  // The one that carries the call with this number. By gloo's rules there is only its stream.
  Communicator of(const Op& op, c10::DeviceIndex gpu, bool batched, int64_t call);

  // Makes the group's own now, for `device_id`. One that is split from another needs no meeting.
  void bind(c10::DeviceIndex gpu, bool isSplit);
  std::optional<c10::DeviceIndex> boundGpu() const { return bound_; }

  // The GPU for a barrier that names none.
  c10::DeviceIndex guessGpu();

  std::vector<c10::Stream> streams(bool withPairs);

 private:
  static constexpr int kWholeGroup = -1;

  Communicator find(c10::DeviceIndex gpu, int peer, std::optional<int64_t> call);
  void connect(const Communicator& made, int peer, int64_t call);

  const Backend& group_;
  Peers& peers_;
  std::optional<c10::DeviceIndex> bound_;

  std::mutex mutex_;
  std::map<std::pair<int, c10::DeviceIndex>, Communicator> known_;  // by peer and GPU
  uint64_t wholeGroups_ = 0;
};

}  // namespace fakepg
