// The operators that the mode calls on values. Nothing here specialises a symbol.
#pragma once

#include <array>

#include "keyrail/sdk/call.h"
#include "plugins/functional/layout.h"
#include "plugins/functional/route.h"

namespace keyrail::functional {

// The view operators, or their pure forms, which copy.
struct ViewOps {
  bool alias;
  Op slice, transpose, view, view_dtype, broadcast_to, as_strided, view_bytes;
};
extern const ViewOps kAliasingViews;
extern const ViewOps kCopyingViews;

// An Index[] argument, which borrows from this.
class IndexList {
 public:
  explicit IndexList(const Index& index);
  IndexList(const IndexList&) = delete;
  IndexList& operator=(const IndexList&) = delete;
  operator KrValue() const { return ListValue(items_); }

 private:
  using Bounds = std::array<KrValue, 3>;
  Vector<Bounds> bounds_;
  Vector<KrValue> items_;
};

Tensor Empty(KrDType dtype, Sizes shape, const KrDevice* device);
Tensor Zeros(KrDType dtype, Sizes shape, const KrDevice* device);

// The value's elements and then zeros, in a shape that is no smaller.
Tensor Padded(const Tensor& value, Sizes shape, const ViewOps& ops);

// Some layouts do not allow these two views, and then they start from a copy.
Tensor Reshape(Tensor value, Sizes shape, const ViewOps& ops);
Tensor Retype(const Tensor& value, KrDType dtype, const ViewOps& ops);

// The value itself if the order changes nothing.
Tensor Transpose(const Tensor& value, std::span<const int> order, const ViewOps& ops);

// For `as_strided`. A symbolic offset can be negative where the view turns out to be empty.
Size ValidOffset(const KrLayout& layout);

// A true view of the tensor's storage, in any dtype.
Tensor ViewAs(const Tensor& tensor, const KrLayout& layout);

// Has the keys below grow the tensor's storage, and leaves the tensor as it is.
void GrowStorageOf(const Tensor& tensor, int64_t nbytes);

// The value, or a copy of it, with the layout's strides and offset 0.
Tensor WithStrides(Tensor value, const Layout& layout);

// ---- The operand of a `copy_` into a tensor with that dtype, shape and device

// Whether it could stand for the tensor as it is.
bool Matches(const KrValue& operand, KrDType dtype, Sizes shape, const KrDevice* device);

// What it leaves in the tensor. That may be the operand itself.
Tensor Converted(const KrValue& operand, KrDType dtype, Sizes shape, const KrDevice* device);

// The same, if that takes no scatter, or else null. The value shares memory with nothing else: it
// is the operand itself only if the caller says that it is `spare`.
Tensor Replacement(const KrValue& operand, bool spare, KrDType dtype, Sizes shape,
                   const KrDevice* device);

// Whether it is one element, and so means the same for any shape.
bool IsUniform(const KrValue& operand);

// It, with the whole shape.
Tensor Stretched(KrTensor* operand, Sizes shape, const ViewOps& ops);

}  // namespace keyrail::functional
