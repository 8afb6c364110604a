#include "plugins/fake/fake_mode.h"

namespace keyrail::fake {
namespace {

// An in-place view operator may have changed either tensor since the twin was made.
bool StillMatches(const KrTensor* twin, const KrTensor* original) {
  return DTypeOf(twin) == DTypeOf(original) && Known(Equal(ShapeOf(twin), ShapeOf(original))) &&
         Known(Equal(StridesOf(twin), StridesOf(original))) &&
         twin->layout.offset == original->layout.offset &&
         ((twin->flags ^ original->flags) & KR_TENSOR_READ_ONLY) == 0;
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
  const std::lock_guard lock(mutex_);
  KrStorage* storage = TwinStorage(tensor->storage);
  Tensor& twin = tensors_[tensor];
  if (!twin || twin->storage != storage || !StillMatches(twin.get(), tensor)) {
    twin = NewFake(storage, tensor);
    if (isolated_) twins_and_originals_[twin.get()] = {twin, Tensor::Share(tensor)};
  }
  return twin;
}

Tensor FakeMode::Alias(KrTensor* tensor) {
  const std::lock_guard lock(mutex_);
  return NewFake(Owns(tensor) ? tensor->storage : TwinStorage(tensor->storage), tensor);
}

Tensor FakeMode::Original(KrTensor* twin) {
  const std::lock_guard lock(mutex_);
  const auto found = twins_and_originals_.find(twin);
  return found != twins_and_originals_.end() ? found->second.second : nullptr;
}

KrStorage* FakeMode::TwinStorage(KrStorage* original) {
  Storage& twin = storages_[original];
  if (!twin || twin->nbytes != original->nbytes) Check(api->storage_twin(original, twin.Out()));
  return twin.get();
}

Tensor FakeMode::NewFake(KrStorage* storage, const KrTensor* like) {
  Tensor fake;
  Check(api->tensor_view(storage, &like->layout, like->flags & KR_TENSOR_READ_ONLY, fake.Out()));
  Adopt(fake.get());
  return fake;
}

}  // namespace keyrail::fake
