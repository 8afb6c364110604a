#include "plugins/ops/common/optional_copy.h"

#include "libs/contracts/proxy.h"

namespace keyrail::ops {

bool MayCopyOptionally(const KrTensor* x) {
  // A view of a read-only tensor is read-only, and a copy is not.
  if ((x->flags & (KR_TENSOR_SYMBOLIC | KR_TENSOR_READ_ONLY)) != KR_TENSOR_SYMBOLIC) return false;
  const Condition contiguous = Contiguity(x);
  if (keys::kProxy.top() == nullptr || Known(contiguous) || Known(!contiguous)) return false;
  const KrSym* symbol = contiguous.AsValue().as.sym;
  KrValue example = kr_none();
  Check(symbol->table->hint(symbol, &example));
  return example.tag == KR_BOOL && example.as.i == 0;
}

Tensor OptionalCopy(KrTensor* x) {
  Tensor copy = "copy"_op(x);
  contracts::kNoteOptionalCopy(keys::kProxy.top(), x, copy.get());
  return copy;
}

}  // namespace keyrail::ops
