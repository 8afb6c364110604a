// The families of kernels, each in the file of its name. A kernel has two halves: a function that
// the host calls, and the command that it queues.
#pragma once

#include "keyrail/sdk/plugin.h"
#include "libs/loops/loops.h"
#include "libs/pointwise/operators.h"
#include "plugins/mtia/driver.h"

namespace keyrail::mtia {

using loops::ActiveLoops;
using loops::ComputeDType;
using loops::CopyMatrix;
using loops::Matrix;

void RegisterDma(const Registrar& registrar);
void RegisterDraws(const Registrar& registrar);
void RegisterLayers(const Registrar& registrar);
void RegisterLines(const Registrar& registrar);
void RegisterLookups(const Registrar& registrar);
void RegisterPointwise(const Registrar& registrar);
void RegisterProducts(const Registrar& registrar);
void RegisterQuantized(const Registrar& registrar);
void RegisterReductions(const Registrar& registrar);

// A contiguous tensor, as a command holds it.
struct Buffer {
  Address address;
  int64_t count;
  KrDType dtype;  // None for an optional argument that is absent.

  static Buffer Of(const KrTensor* tensor) {
    if (tensor == nullptr) return {};
    return {Address::Of(tensor), tensor->numel, DTypeOf(tensor)};
  }
  static Buffer Of(const KrValue& value) { return Of(TensorOf(value)); }

  bool present() const { return dtype != KR_DTYPE_NONE; }
  int64_t nbytes() const { return count * ItemSize(dtype); }

  // Each gives the elements as one row. `moved` is how many the command will touch.
  Matrix Read(Chip& chip, int64_t moved) const {
    const std::byte* bytes = chip.Read(address, nbytes(), moved * ItemSize(dtype));
    return Matrix::Dense(const_cast<std::byte*>(bytes), dtype, 1, count);
  }
  Matrix Write(Chip& chip, int64_t moved) const {
    return Matrix::Dense(chip.Write(address, nbytes(), moved * ItemSize(dtype)), dtype, 1, count);
  }
  Matrix Read(Chip& chip) const { return Read(chip, count); }
  Matrix Write(Chip& chip) const { return Write(chip, count); }
};

// `source` itself if it has dense rows of `dtype`, or else a copy of it in `room`.
inline Matrix Staged(const Matrix& source, KrDType dtype, void* room) {
  if (source.HasDenseRowsOf(dtype)) return source;
  const Matrix copy = Matrix::Dense(room, dtype, source.rows, source.cols);
  CopyMatrix(copy, source);
  return copy;
}

// Where to compute what belongs in `target`. `WriteBack` puts it there.
inline Matrix StandIn(const Matrix& target, KrDType dtype, void* room) {
  if (target.HasDenseRowsOf(dtype)) return target;
  return Matrix::Dense(room, dtype, target.rows, target.cols);
}
inline void WriteBack(const Matrix& target, const Matrix& stand_in) {
  if (stand_in.data != target.data) CopyMatrix(target, stand_in);
}

// A shape as three factors, around the axes from `begin` up to `end`.
struct Factors {
  int64_t outer = 1;
  int64_t middle = 1;
  int64_t inner = 1;

  static Factors Of(const KrTensor* x, int begin, int end) {
    Factors factors;
    for (int i = 0; i < RankOf(x); ++i) {
      (i < begin ? factors.outer : i < end ? factors.middle : factors.inner) *= x->dl.shape[i];
    }
    return factors;
  }
  static Factors Around(const KrTensor* x, const KrValue& axis) {
    const int index = static_cast<int>(axis.as.i < 0 ? axis.as.i + RankOf(x) : axis.as.i);
    return Of(x, index, index + 1);
  }

  // One of the `outer * inner` lines along the middle, of a tensor that is given as one row.
  Matrix Line(const Matrix& all, int64_t index) const {
    const int64_t start = middle > 0 ? index / inner * middle * inner + index % inner : 0;
    return {all.At(0, start), all.dtype, 1, middle, 0, inner * all.col_stride};
  }
};

}  // namespace keyrail::mtia
