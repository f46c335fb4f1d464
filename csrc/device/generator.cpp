#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <cstring>
#include <random>

#include "gpus.h"

namespace fakepg::device {
namespace {

constexpr uint64_t kOffsetUnit = 4;

class GpuGenerator final : public c10::GeneratorImpl {
 public:
  explicit GpuGenerator(c10::DeviceIndex gpu)
      : GeneratorImpl(cuda(gpu), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_->seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetUnit == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }
  uint64_t get_offset() const override { return state_->offset; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    State state{};  // A state of the seed alone is valid too.
    TORCH_CHECK(bytes.numel() == sizeof(State) || bytes.numel() == sizeof(state.seed),
                "RNG state is wrong size");
    std::memcpy(&state, bytes.data(), bytes.numel());
    set_offset(state.offset);
    state_->seed = state.seed;
  }

  // These two share a state between generators.
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    const auto other = c10::make_intrusive<GpuGenerator>(device().index());
    other->state_ = state_;
    return other;
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state_ = static_cast<GpuGenerator&>(*other).state_;
  }

 private:
  struct State {
    uint64_t seed, offset;
  };

  GeneratorImpl* clone_impl() const override {
    auto* clone = new GpuGenerator(device().index());
    *clone->state_ = *state_;
    return clone;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>(State{c10::default_rng_seed_val, 0});
};

}  // namespace

const at::Generator& defaultGenerator(c10::DeviceIndex gpu) {
  static auto& generators = *new std::array<at::Generator, kMostGpus>;
  gpu = usable(cuda(gpu));
  const std::lock_guard lock(mutex);
  if (!generators[gpu].defined()) (generators[gpu] = newGenerator(gpu)).seed();
  return generators[gpu];
}

at::Generator newGenerator(c10::DeviceIndex gpu) { return at::make_generator<GpuGenerator>(gpu); }

at::Generator drawFrom(const at::Generator& generator) {
  c10::GeneratorImpl& source = *generator.unsafeGetGeneratorImpl();
  std::unique_lock lock(source.mutex_);
  uint64_t word = c10::twang_mix64(source.current_seed()) ^ c10::twang_mix64(~source.get_offset());
  source.set_offset(source.get_offset() + kOffsetUnit);
  lock.unlock();

  // The whole state is filled, since the engine would take only 32 bits of a seed.
  at::Generator host = at::make_generator<at::CPUGeneratorImpl>();
  at::mt19937 engine = host.get<at::CPUGeneratorImpl>()->engine();
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& each : data.state_) each = c10::twang_mix64(word += 0x9E3779B97F4A7C15) >> 16;
  engine.set_data(data);
  host.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return host;
}

}  // namespace fakepg::device
