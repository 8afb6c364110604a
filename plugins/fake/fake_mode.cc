#include "plugins/fake/fake_mode.h"

#include "absl/base/no_destructor.h"
#include "absl/container/inlined_vector.h"
#include "libs/contracts/fake.h"
#include "libs/op_cache/op_cache.h"
#include "plugins/fake/symbolic_layouts.h"

namespace keyrail::fake {
namespace {

struct KeyHook {
  uint64_t key;
  const KrOp* service;
};

// Outermost first.
absl::InlinedVector<KeyHook, 4> FindHooks(const KrOp* holder) {
  absl::InlinedVector<KeyHook, 4> hooks;
  Value names;
  Check(api->key_list(names.Out()));
  for (const KrValue& name : ItemsOf(*names)) {
    Value hook;
    Check(api->attribute_get(holder, name.as.chars, hook.Out()));
    if (hook->tag == KR_NONE) continue;
    if (hook->tag != KR_OP) {
      Fail(KR_ERROR_PLUGIN, "the hook of the key ", StringOf(name), " for fakes is not a service");
    }
    hooks.push_back({GetKey(name.as.chars)->mask, hook->as.op});
  }
  return hooks;
}

// Lets each of the original's modes copy its state. A hook may ask for more twins, so the caller
// holds no lock.
Tensor RunHooks(Tensor fake, KrTensor* original, std::optional<KrObject*> mode_of_twin = {}) {
  const uint64_t keys = original->keys | original->storage->keys;
  if ((keys & ~(twins_key->mask | fake_key->mask)) == 0) return fake;
  const auto args = contracts::FakeHook::Pack(fake.get(), original, mode_of_twin);
  for (const auto& [key, service] : CachedFor<FindHooks>(contracts::kTwin.op())) {
    if ((keys & key) == 0) continue;
    Results unused(KR_MAX_RESULTS);
    Check(api->call(service, args.data(), args.size(), unused.data()));
  }
  return fake;
}

// An in-place view operator may have changed either tensor since the twin was made.
bool StillMatches(const KrTensor* twin, const KrTensor* original) {
  return DTypeOf(twin) == DTypeOf(original) && Known(Equal(ShapeOf(twin), ShapeOf(original))) &&
         Known(Equal(StridesOf(twin), StridesOf(original))) &&
         twin->layout.offset == original->layout.offset &&
         ((twin->flags ^ original->flags) & KR_TENSOR_READ_ONLY) == 0;
}

// It lasts while a mode or a symbol needs it.
Object SharedSymbols() {
  static constinit std::mutex mutex;
  static absl::NoDestructor<WeakRef<KrObject>> shared;
  const std::lock_guard lock(mutex);
  Object symbols = shared->Lock();
  if (!symbols) {
    symbols = MakeObject<Symbols>();
    *shared = WeakRef(symbols.get());
  }
  return symbols;
}

}  // namespace

bool FakeMode::Owns(KrTensor* tensor) {
  if (!IsFake(tensor)) return false;
  return !isolated_ || GetAttachment(tensor->storage, ObjectOf(this))->tag != KR_NONE;
}

void FakeMode::Adopt(KrTensor* tensor) {
  if (Owns(tensor)) return;
  tensor->keys |= twins_key->mask | fake_key->mask;
  if (isolated_) SetAttachment(tensor->storage, ObjectOf(this), kr_bool(true));
}

Tensor FakeMode::Twin(KrTensor* tensor) {
  if (Owns(tensor)) return Tensor::Share(tensor);
  std::unique_lock lock(mutex_);
  KrStorage* storage = TwinStorage(tensor->storage);
  Tensor& known = tensors_[tensor];
  if (!known || known->storage != storage || !StillMatches(known.get(), tensor)) {
    known = NewFake(storage, tensor, tensor->layout);
    if (isolated_) twins_and_originals_[known.get()] = {known, Tensor::Share(tensor)};
  }
  Tensor twin = known;
  lock.unlock();
  return RunHooks(std::move(twin), tensor, ObjectOf(this));
}

Tensor FakeMode::Alias(KrTensor* tensor) {
  std::unique_lock lock(mutex_);
  Tensor alias = NewFake(Owns(tensor) ? tensor->storage : TwinStorage(tensor->storage), tensor,
                         tensor->layout);
  lock.unlock();
  return RunHooks(std::move(alias), tensor);
}

Tensor FakeMode::Original(KrTensor* twin) {
  const std::lock_guard lock(mutex_);
  const auto found = twins_and_originals_.find(twin);
  return found != twins_and_originals_.end() ? found->second.second : nullptr;
}

Value FakeMode::Originals() {
  const std::lock_guard lock(mutex_);
  auto next = twins_and_originals_.begin();
  return Value::List(twins_and_originals_.size(), [&](size_t) { return (next++)->second.second; });
}

Symbols& FakeMode::MakeSymbols(bool own) {
  if (Symbols* made = symbols()) return *made;
  // Not std::call_once: to pass an exception on, the C library may need memory, and aborts without.
  static constinit std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (symbols() == nullptr) {
    symbols_object_ = own ? MakeObject<Symbols>() : SharedSymbols();
    symbols_.store(&Unwrap<Symbols>(symbols_object_.get()), std::memory_order_release);
  }
  return *symbols();
}

Symbols& FakeMode::SymbolsFor(std::span<const KrValue> args) {
  Symbols* found = nullptr;
  ForEachTensor(args, [&](const KrTensor* tensor) {
    for (const Size size : ShapeOf(tensor)) {
      if (size.is_symbolic()) found = TryUnwrap<Symbols>(kr_size_symbol(size.raw())->owner);
    }
  });
  return found != nullptr && !isolated_ ? *found : MakeSymbols(isolated_);
}

Tensor FakeMode::Symbolic(KrTensor* tensor, std::string_view source, const KrValue& axes,
                          int64_t min_size) {
  Symbols& owner = MakeSymbols(/*own=*/true);
  const SymbolicLayout layout = Generalize(owner, tensor, source, axes, min_size);
  std::unique_lock lock(mutex_);
  // The storage's size is about to change, and other modes may be using the example.
  KrStorage* storage = isolated_ && Owns(tensor) ? tensor->storage : TwinStorage(tensor->storage);
  const bool varies = std::ranges::any_of(Sizes(layout.shape), &Size::is_symbolic);
  if (const Size had = storage->nbytes;
      (varies || had.is_symbolic()) && !owner.Owns(had.AsValue())) {
    const Size nbytes =
        layout.nbytes ? *layout.nbytes
                      : owner.NewInput(Concat("storage_bytes(", source, ")"), ExampleOf(had), 0);
    // A storage keeps the owner of its size alive, so the two trade.
    Storage sized;
    Check(api->storage_new(storage->device, nbytes.raw(), KR_STORAGE_NO_DATA, sized.Out()));
    std::swap(storage->nbytes, sized->nbytes);
  }
  Tensor fake = NewFake(storage, tensor,
                        MakeLayout(DTypeOf(tensor), layout.shape, layout.strides, layout.offset));
  lock.unlock();
  return RunHooks(std::move(fake), tensor);
}

Size FakeMode::Symbol(const KrValue& example, std::string_view source) {
  const int64_t value = example.tag == KR_INT ? example.as.i : ExampleOf(Size::Of(example));
  return MakeSymbols(/*own=*/true).NewInput(std::string(source), value);
}

KrStorage* FakeMode::TwinStorage(KrStorage* original) {
  auto& [twin, original_bytes] = storages_[original];
  if (!twin || original_bytes != original->nbytes) {
    Check(api->storage_twin(original, twin.Out()));
    original_bytes = original->nbytes;
  }
  return twin.get();
}

Tensor FakeMode::NewFake(KrStorage* storage, const KrTensor* like, const KrLayout& layout) {
  Tensor fake;
  Check(api->tensor_view(storage, &layout, like->flags & KR_TENSOR_READ_ONLY, fake.Out()));
  Adopt(fake.get());
  return fake;
}

}  // namespace keyrail::fake
