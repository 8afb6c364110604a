// Making tensors, and changing where they look.
#pragma once

#include "core/tensor/attachments.h"
#include "core/tensor/storage.h"
#include "keyrail/sdk/tensor.h"

namespace keyrail::core {

extern const KrObjectType kTensorType;

struct TensorImpl : KrTensor {
  static constexpr int kInlineRank = 6;

  bool HoldsOnlyItsStorage() const {
    return !attachments.ever_set() && (flags & KR_TENSOR_SYMBOLIC) == 0 &&
           layout.shape == inline_sizes;
  }

  Attachments attachments;
  KrSize inline_sizes[2 * kInlineRank];  // The shape, then the strides, unless the rank is higher.
};

inline TensorImpl& Impl(KrTensor* tensor) { return *static_cast<TensorImpl*>(tensor); }

// Bytes from the start of the storage.
struct ByteSpan {
  int64_t begin;
  int64_t end;
};

// Of a tensor that is neither empty nor symbolic.
ByteSpan SpanOf(const KrTensor& tensor);

// How far its elements lie from the first, in elements. It means nothing if the tensor is empty.
struct Reach {
  Size lowest;
  Size highest;
};
Reach ReachOf(const KrTensor& tensor);

Tensor MakeTensor(const KrDevice* device, const KrLayout& layout, uint32_t storage_flags = 0);
Tensor MakeView(KrStorage* storage, const KrLayout& layout, uint32_t flags = 0);
void SetView(KrTensor* tensor, KrStorage* storage, const KrLayout& layout, uint32_t flags);

// Gives memory to a result that a rule made, unless it has some.
inline void AllocateResult(KrTensor* tensor) {
  if (HasData(tensor)) return;
  AllocateStorage(tensor->storage);
  tensor->dl.data = tensor->storage->data;
}

void AllocateResultAs(KrTensor* tensor, const int64_t* shape);

}  // namespace keyrail::core
