#include "communicators.h"

#include <unordered_map>

#include "backend.h"
#include "device/streams.h"

namespace fakepg {

Communicator Communicators::of(const Op& op, c10::DeviceIndex gpu, bool batched, int64_t call) {
  if (!group_.rules().nccl) return find(gpu, kWholeGroup, std::nullopt);
  if (bound_ && gpu != *bound_) {
    C10_THROW_ERROR(DistBackendError,
                    c10::str("Tensor found on device ", device::cuda(gpu),
                             " but backend constrained to ", device::cuda(*bound_)));
  }
  return find(gpu, op.isPointToPoint() && !batched && !bound_ ? op.peer : kWholeGroup, call);
}

void Communicators::bind(c10::DeviceIndex gpu, bool isSplit) {
  bound_ = gpu;
  find(gpu, kWholeGroup, isSplit ? std::nullopt : std::optional(Peers::kGroupCreation));
}

Communicator Communicators::find(c10::DeviceIndex gpu, int peer, std::optional<int64_t> call) {
  const std::pair key(peer, gpu);
  std::unique_lock lock(mutex_);
  if (const auto known = known_.find(key); known != known_.end()) return known->second;

  const auto [low, high] = std::minmax<uint64_t>({uint64_t(group_.getRank()), uint64_t(peer)});
  const std::string& description = group_.getGroupDesc();
  const std::string name =
      c10::str(group_.rules().nccl ? "NCCL's" : "gloo's", " stream for group \"",
               description == "default_pg"  ? "world"
               : description == "undefined" ? group_.getGroupUid()
                                            : description,
               "\"", peer == kWholeGroup ? "" : c10::str(" and rank ", group_.ranks()[peer]));
  const Communicator made{peer == kWholeGroup ? wholeGroups_++ : (low + 1) << 32 | high,
                          device::newStream(gpu, name)};
  known_.emplace(key, made);
  lock.unlock();
  try {
    if (call && peer != group_.getRank()) connect(made, peer, *call);
  } catch (...) {
    lock.lock();
    known_.erase(key);
    throw;
  }
  return made;
}

void Communicators::connect(const Communicator& made, int peer, int64_t call) {
  const std::vector<int64_t> gpus =
      peers_.connect(made.id, peer == kWholeGroup ? std::nullopt : std::optional(peer),
                     device::identityOf(made.stream.device_index()), call);
  if (group_.rules().sharesGpus) return;
  std::unordered_map<int64_t, int> users;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    const auto [other, isNew] = users.emplace(gpus[rank], rank);
    if (isNew) continue;
    C10_THROW_ERROR(
        DistBackendError,
        c10::str("NCCL error: invalid usage\nDuplicate GPU detected : rank ", other->second,
                 " and rank ", rank, " both on CUDA device ", uint32_t(gpus[rank]),
                 "\nGive each rank its own GPU before it makes a tensor: "
                 "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))"));
  }
}

c10::DeviceIndex Communicators::guessGpu() {
  if (bound_) return *bound_;
  const std::lock_guard lock(mutex_);
  if (!known_.empty()) return known_.begin()->first.second;
  return group_.ranks()[group_.getRank()] % std::max(device::gpuCount(), 1);
}

std::vector<c10::Stream> Communicators::streams(bool withPairs) {
  const std::lock_guard lock(mutex_);
  std::vector<c10::Stream> streams;
  for (const auto& [key, known] : known_) {
    if (withPairs || key.first == kWholeGroup) streams.push_back(known.stream);
  }
  return streams;
}

}  // namespace fakepg
