#include "plugins/graph/compile/homes.h"

namespace keyrail::graph {

Tensor Homes::Place(ValueId id, const KrDevice* device, KrLayout layout,
                    std::span<const Tensor> slots) {
  const Home& home = by_value_[id];
  if (home.lender != kNobody) {
    const KrTensor* lender = slots[home.lender].get();
    layout.offset = lender->layout.offset;
    return NewView(lender, layout);
  }
  if (home.block >= std::ssize(blocks_)) blocks_.resize(home.block + 1);
  Storage block = blocks_[home.block].Lock();
  if (!block) {
    Check(api->storage_new(device, home.block_bytes, 0, block.Out()));
    blocks_[home.block] = WeakRef<KrStorage>(block.get());
  }
  layout.offset = home.offset / ItemSize(layout.dtype);
  Tensor tensor;
  Check(api->tensor_view(block.get(), &layout, 0, tensor.Out()));
  return tensor;
}

}  // namespace keyrail::graph
