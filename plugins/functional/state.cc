#include "plugins/functional/state.h"

namespace keyrail::functional {

const Region& Source::region() {
  if (!known_region) known_region = Region::Of(as_found.get());
  return *known_region;
}

bool Source::is_as_found() const {
  const auto same = [](Sizes a, Sizes b) {
    return std::equal(a.raw(), a.raw() + a.size(), b.raw(), b.raw() + b.size());
  };
  return tensor->storage == storage() && tensor->layout.offset == as_found->layout.offset &&
         tensor->flags == as_found->flags && same(ShapeOf(tensor.get()), ShapeOf(as_found.get())) &&
         same(StridesOf(tensor.get()), StridesOf(as_found.get()));
}

Span Source::reach() const {
  const int64_t nbytes = Size(storage()->nbytes).Specialize();
  return {0, nbytes - nbytes % as_found->itemsize};
}

Region Source::Covering(Span span) const {
  if (!reach().Contains(span)) return Region::Flat(KR_DTYPE_UINT8, span);
  const int64_t mask = as_found->itemsize - 1;
  return Region::Flat(DTypeOf(as_found.get()), {span.begin & ~mask, (span.end + mask) & ~mask});
}

void Block::Specialize() {
  if (!symbolic_frame) return;
  piece.frame = Region::Of(symbolic_frame->raw());
  symbolic_frame = nullptr;
}

void Block::ForgetReaders() {
  readers.Drain([](const Object& state) { StateIn(state).value = nullptr; });
}

TensorState& ViewChain::base_state() const { return StateIn(base); }

const Region& TensorState::region() {
  if (!known_region) known_region = Region::Of(view_chain->layout.raw());
  return *known_region;
}

}  // namespace keyrail::functional
