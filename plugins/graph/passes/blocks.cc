#include "plugins/graph/passes/blocks.h"

#include <algorithm>
#include <tuple>

#include "keyrail/sdk/format.h"
#include "plugins/graph/ir/placement.h"
#include "plugins/graph/passes/calls.h"

namespace keyrail::graph {
namespace {

constexpr int64_t kPageBytes = 4096;

}  // namespace

void Blocks::Add(const KrTensor* tensor, const Source* source) {
  if (!HasData(tensor)) {
    Fail(KR_ERROR_DATA_DEPENDENT, source != nullptr ? source->label : "a constant", ", ",
         FormatValue(Borrow(tensor)), ", is fake and has no data; trace with the real tensor, or ",
         "make it an argument");
  }
  AnnounceRead(tensor);
  const auto [entry, added] = index_.try_emplace(tensor->storage, uses_.size());
  if (added) uses_.push_back({tensor->storage});
  Use& use = uses_[entry->second];
  use.alignment = std::max<int64_t>(use.alignment, tensor->itemsize);
  const bool whole = source != nullptr && source->uses_offset;
  use.keeps_offsets |= whole;
  use.keeps_overlaps |= source != nullptr && source->placement.leader != kNobody;

  const Footprint footprint(tensor, whole);
  if (footprint.begin == footprint.end) return;
  const int64_t begin = footprint.begin - use.AddressOf(0);
  const int64_t end = footprint.end - use.AddressOf(0) + kPageBytes - 1;
  use.begin = std::min(use.begin, begin - begin % kPageBytes);
  use.end = std::max(use.end, std::min(end - end % kPageBytes, tensor->storage->nbytes));
}

void Blocks::AddGroup(std::span<Use* const> group, std::vector<Block>& blocks) {
  const int64_t start = group[0]->AddressOf(group[0]->begin);
  const bool can_join = std::ranges::all_of(group, [&](const Use* use) {
    const int64_t shift = use->AddressOf(0) - start;
    return use->keeps_offsets ? shift == 0 : shift % use->alignment == 0;
  });
  if (!can_join) {
    if (std::ranges::any_of(group, &Use::keeps_overlaps)) {
      Fail(KR_ERROR_NOT_IMPLEMENTED, "cannot copy captured tensors that were imported separately ",
           "from overlapping memory, since one storage would not give them their offsets; import ",
           "the memory once, and take views of it");
    }
    for (Use* const& use : group) AddGroup({&use, 1}, blocks);
    return;
  }
  Block block = {group[0]->storage->device};
  for (Use* use : group) {
    use->block = static_cast<int32_t>(blocks.size());
    use->shift = use->AddressOf(0) - start;
    const int64_t begin = block.nbytes - use->shift;
    if (begin >= use->end) continue;
    block.pieces.push_back({use->storage, begin, use->end - begin});
    block.nbytes += use->end - begin;
  }
  blocks.push_back(std::move(block));
}

std::vector<Block> Blocks::Gather() {
  std::vector<Use*> order;
  for (Use& use : uses_) {
    use.begin = std::min(use.begin, use.end);
    order.push_back(&use);
  }
  std::ranges::sort(order, {}, [](const Use* use) {
    return std::tuple(use->storage->device, use->AddressOf(use->begin), use);
  });
  std::vector<std::span<Use* const>> groups;
  for (auto first = order.begin(); first != order.end();) {
    const KrStorage& storage = *(*first)->storage;
    int64_t end = (*first)->AddressOf((*first)->end);
    auto next = first + 1;
    for (; next != order.end() && storage.address != 0; ++next) {
      const Use& use = **next;
      if (use.storage->device != storage.device || use.AddressOf(use.begin) >= end) break;
      end = std::max(end, use.AddressOf(use.end));
    }
    groups.emplace_back(first, next);
    first = next;
  }
  // In the order of first use, so that a file does not depend on where the allocator put things.
  std::ranges::sort(groups, {},
                    [](std::span<Use* const> group) { return std::ranges::min(group); });
  std::vector<Block> blocks;
  for (const std::span<Use* const> group : groups) AddGroup(group, blocks);
  return blocks;
}

KrLayout Blocks::LayoutInBlock(const KrTensor* tensor) const {
  KrLayout layout = tensor->layout;
  // Only an empty tensor can lie before its block.
  layout.offset = std::max<int64_t>(layout.offset + UseOf(tensor).shift / tensor->itemsize, 0);
  return layout;
}

}  // namespace keyrail::graph
