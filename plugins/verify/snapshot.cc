#include "plugins/verify/snapshot.h"

#include <algorithm>

namespace keyrail::verify {
namespace {

// A copy starts at a multiple of this, so that its tensors are aligned as the originals are.
constexpr int64_t kAlignment = 64;

struct Span {
  KrStorage* storage;
  int64_t begin;
  int64_t end;
  size_t tensor;

  auto operator<=>(const Span&) const = default;
};

Span SpanOf(const Tensors& tensors, size_t index, Reach reach) {
  const KrTensor* tensor = tensors[index].get();
  if (reach == Reach::kWholeStorage) return {tensor->storage, 0, tensor->storage->nbytes, index};
  int64_t first = tensor->layout.offset;
  int64_t last = first;
  for (int i = 0; i < RankOf(tensor); ++i) {
    const int64_t extent = (tensor->layout.shape[i] - 1) * tensor->layout.strides[i];
    (extent < 0 ? first : last) += extent;
  }
  return {tensor->storage, first * tensor->itemsize / kAlignment * kAlignment,
          (last + 1) * tensor->itemsize, index};
}

}  // namespace

Tensors Snapshot(const Tensors& tensors, Reach reach) {
  Tensors copies(tensors.size());
  std::vector<Span> spans;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i]->numel > 0 || reach == Reach::kWholeStorage) {
      spans.push_back(SpanOf(tensors, i, reach));
    } else {
      KrLayout layout = tensors[i]->layout;
      layout.offset = 0;
      copies[i] = NewTensor(api->device_host(), layout);
    }
  }
  std::ranges::sort(spans);
  for (auto first = spans.begin(); first != spans.end();) {
    Span all = *first;
    auto last = first;
    for (; last != spans.end() && last->storage == all.storage && last->begin <= all.end; ++last) {
      all.end = std::max(all.end, last->end);
    }
    Storage copy;
    Check(api->storage_new(api->device_host(), all.end - all.begin, 0, copy.Out()));
    Check(api->storage_copy(copy.get(), 0, all.storage, all.begin, copy->nbytes));
    for (; first != last; ++first) {
      KrLayout layout = tensors[first->tensor]->layout;
      layout.offset -= all.begin / ItemSize(layout.dtype);
      Check(api->tensor_view(copy.get(), &layout, 0, copies[first->tensor].Out()));
    }
  }
  return copies;
}

}  // namespace keyrail::verify
