// torch.Generator on the device: a seed, and the number of calls that have drawn from it.
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>
#include <mutex>

#include "adapter.h"

namespace keyrail::pytorch {
namespace {

// Murmur3's finaliser, which spreads each bit over the whole word.
uint64_t Scramble(uint64_t word) {
  word = (word ^ (word >> 33)) * 0xFF51AFD7ED558CCD;
  word = (word ^ (word >> 33)) * 0xC4CEB9FE1A85EC53;
  return word ^ (word >> 33);
}

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kDeviceType, index}, c10::DispatchKeySet(kDeviceKey)) {}

  int64_t NextSeed() {
    const std::lock_guard lock(mutex_);
    return static_cast<int64_t>(Scramble(Scramble(state_.seed) + ++state_.calls) >> 2);
  }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_offset(uint64_t offset) override { state_.calls = offset; }
  uint64_t get_offset() const override { return state_.calls; }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(state_));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(state_), "the state of a keyrail generator has ",
                sizeof(state_), " bytes, not ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof(state_));
  }

 private:
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state_ = state_;
    return copy;
  }

  struct {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t calls = 0;
  } state_;
};

struct DefaultGenerators {
  std::mutex mutex;
  std::map<c10::DeviceIndex, at::Generator> by_index;
};

}  // namespace

at::Generator NewGenerator(c10::DeviceIndex index) { return at::make_generator<Generator>(index); }

const at::Generator& DefaultGenerator(c10::DeviceIndex index) {
  auto& generators = Immortal<DefaultGenerators>();
  const std::lock_guard lock(generators.mutex);
  at::Generator& generator = generators.by_index[index];
  if (!generator.defined()) generator = NewGenerator(index);
  return generator;
}

int64_t TakeSeed(const std::optional<at::Generator>& given, const KrDevice* device) {
  const at::Generator& generator =
      given && given->defined() ? *given : DefaultGenerator(TorchDevice(device).index());
  TORCH_CHECK(generator.device().type() == kDeviceType,
              "Expected a 'keyrail' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->NextSeed();
}

}  // namespace keyrail::pytorch
