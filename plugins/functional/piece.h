// Reading and replacing part of a value, through pure operators on the keys below.
#pragma once

#include <climits>

#include "keyrail/sdk/call.h"
#include "plugins/functional/region.h"

namespace keyrail::functional {

// The view operators that the mode emits, or their twins that copy.
struct ViewOps {
  bool alias;
  Op slice, transpose, view, view_dtype, broadcast_to, as_strided;
};
extern const ViewOps kAliasingViews;
extern const ViewOps kCopyingViews;

inline constinit const Op kCopy("copy");

// The contents of some memory. `value` has the shape and dtype of `frame`, and any strides.
struct Piece {
  Region frame;
  Tensor value;
};

// Zeros that fill a span.
Piece Blank(KrDType dtype, Span span, const KrDevice* device);

// What the piece holds in `region`: its own value if that is the frame, and null if the region is
// not inside. Takes one strided gather rather than more than `max_views` views.
Tensor Extract(const Piece& piece, const Region& region, const ViewOps& ops,
               int max_views = INT_MAX);

// Makes the piece what `copy_` of `operand` to `region` would leave; or, if the region is not
// inside, leaves it alone and returns false. The new value shares memory with nothing else: it is
// the operand itself only if the caller says that it is `spare`.
bool Insert(Piece& piece, const Region& region, const KrValue& operand, bool spare,
            const ViewOps& ops);

// Inserts a part that is known to be inside.
void Overlay(Piece& piece, const Piece& part, const ViewOps& ops);

// Whether the operand is a tensor that could stand for the region of `device` as it is.
bool Matches(const KrValue& operand, const Region& region, const KrDevice* device);

// Some tensor of that dtype on the same storage, for `as_strided` to start from.
Tensor AsDType(Tensor tensor, KrDType dtype);

// Any region of the tensor's storage. Only aliasing views can change the dtype.
Tensor AsStrided(const Tensor& tensor, const Region& region, const ViewOps& ops);

// Whether a tensor of the region's shape has its strides too.
bool HasStrides(const KrTensor* tensor, const Region& region);

}  // namespace keyrail::functional
