#include "group.h"

#include "backend.h"

namespace fakepg {
namespace {

using Side = c10::intrusive_ptr<c10d::Backend>;

Side sideOf(c10d::ProcessGroup& group, c10::DeviceType type) {
  return std::ranges::count(group.getDeviceTypes(), type, &c10::Device::type)
             ? group.getBackend(type)
             : nullptr;
}

class Group final : public c10d::ProcessGroup {
 public:
  Group(c10::intrusive_ptr<c10d::Store> store, const Side& host, const Side& gpu)
      : c10d::ProcessGroup(std::move(store), (host ? host : gpu)->getRank(),
                           (host ? host : gpu)->getSize()) {
    const auto typeOf = [](const Side& side) { return strToBackendType(side->getBackendName()); };
    // torch keeps one backend of each type.
    const bool clashes = host && gpu && host != gpu && typeOf(host) == typeOf(gpu);
    setDefaultBackend(typeOf(!host || (gpu && typeOf(gpu) == BackendType::NCCL) ? gpu : host));
    if (host) setBackend(c10::kCPU, typeOf(host), host);
    if (gpu) setBackend(c10::kCUDA, clashes ? BackendType::NCCL : typeOf(gpu), gpu);
  }

  const std::string getBackendName() const override {
    return getDefaultBackend()->getBackendName();
  }
  uint64_t getSequenceNumberForGroup() override {
    return getDefaultBackend()->getSequenceNumberForGroup();
  }
#if !FAKEPG_TORCH_AT_LEAST(2, 14)
  void setSequenceNumberForGroup() override {}
#endif

  c10::intrusive_ptr<ProcessGroup> splitGroup(
      const std::vector<int>& ranks, const std::optional<std::chrono::milliseconds>& timeout,
      const std::optional<c10::intrusive_ptr<c10d::Backend::Options>>& options,
      const std::optional<std::string>& name, const std::optional<std::string>& description
#if FAKEPG_TORCH_AT_LEAST(2, 13)
      ,
      const std::optional<std::vector<c10::Device>>& /*devices*/
#endif
      ) override {
    // torch writes the subgroup's name into the options that it is given, so give it a copy.
    const auto& own = static_cast<Backend&>(*getDefaultBackend()).options();
    const auto plain = ProcessGroup::splitGroup(
        ranks, timeout, options.value_or(c10::make_intrusive<Options>(own)), name, description);
    if (!plain) return nullptr;
    auto group = c10::make_intrusive<Group>(plain->getStore(), sideOf(*plain, c10::kCPU),
                                            sideOf(*plain, c10::kCUDA));
    group->setGroupDesc(plain->getGroupDesc());
    return group;
  }
};

}  // namespace

c10::intrusive_ptr<c10d::ProcessGroup> makeGroup(c10::intrusive_ptr<c10d::Store> store,
                                                 const Side& host, const Side& gpu) {
  return c10::make_intrusive<Group>(std::move(store), host, gpu);
}

}  // namespace fakepg
