// What the kernels on the LAPACK in our private OpenBLAS share. Each matrix of a batch is copied to
// column-major order. Threads share out the matrices of a batch, or the work on a single one.
#pragma once

#include <algorithm>
#include <cmath>
#include <complex>
#include <limits>
#include <vector>

#include "plugins/cpu/common/libraries.h"
#include "plugins/cpu/common/staging.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/linalg/routines.h"
#include "plugins/cpu/linalg/shared_copy.h"
#include "plugins/cpu/linalg/triangular.h"
#include "plugins/cpu/linalg/zeros.h"

namespace keyrail::cpu {

// A column-major matrix, which starts as zeros.
template <typename T>
class Columns {
 public:
  Columns(int64_t rows, int64_t cols)
      : rows_(rows), cols_(cols), leading_(std::max<int64_t>(rows, 1)) {
    constexpr int64_t kMost = std::numeric_limits<lapack_int>::max();
    if (rows * cols > kMost) {
      Fail(KR_ERROR_VALUE, "LAPACK cannot index a matrix of ", rows, " by ", cols);
    }
    const int64_t padded = OddLines(rows * sizeof(T)) / sizeof(T);
    if (rows >= 128 && cols > 1 && padded * cols <= kMost) leading_ = padded;
    elements_ = Zeros<T>(std::max<int64_t>(rows == 0 ? 0 : leading_ * cols, 1));
  }
  explicit Columns(const Matrix& from) : Columns(from.rows, from.cols) { Load(from); }

  static Columns Identity(int64_t rows, int64_t cols) {
    Columns identity(rows, cols);
    for (int64_t i = 0; i < std::min(rows, cols); ++i) identity(i, i) = 1;
    return identity;
  }

  lapack_int rows() const { return static_cast<lapack_int>(rows_); }
  lapack_int cols() const { return static_cast<lapack_int>(cols_); }
  lapack_int leading() const { return static_cast<lapack_int>(leading_); }
  T* data() { return elements_.data(); }
  // With the gaps between the columns.
  int64_t size() const { return elements_.size(); }
  Submatrix<T> block() { return {data(), rows(), cols(), leading()}; }
  T& operator()(int64_t row, int64_t col = 0) { return elements_[row + col * leading_]; }

  // Both use the top left corner.
  void Load(const Matrix& from) {
    if (from.rows > 0 && from.cols > 0) CopyOnThreads(Corner(from), from);
  }
  void Store(const Matrix& to) {
    if (to.rows > 0 && to.cols > 0) CopyOnThreads(to, Corner(to));
  }

  void ZeroTriangle(bool upper) {
    ParallelFor(rows_ > 0 ? cols_ : 0, rows_ / 2 + 1, [&](int64_t begin, int64_t end) {
      for (int64_t col = begin; col < end; ++col) {
        T* column = &(*this)(0, col);
        const int64_t edge = std::min(upper ? col : col + 1, rows_);
        std::fill(column + (upper ? 0 : edge), column + (upper ? edge : rows_), 0);
      }
    });
  }

  // The iterative routines may print or spin on anything else.
  void RequireFinite() const {
    const auto finite = [](T x) {
      return std::isfinite(std::real(x)) && std::isfinite(std::imag(x));
    };
    ParallelFor(size(), 1, [&](int64_t begin, int64_t end) {
      if (!std::all_of(elements_.begin() + begin, elements_.begin() + end, finite)) {
        Fail(KR_ERROR_LINALG, "a matrix holds inf or nan");
      }
    });
  }

  Matrix Corner(const Matrix& like) {
    return Matrix::Dense(data(), KR_DTYPE_FLOAT32 + kPrecision<T>, cols_, leading_)
        .Transposed()
        .Block(0, 0, like.rows, like.cols);
  }

 private:
  int64_t rows_;
  int64_t cols_;
  int64_t leading_;
  Zeros<T> elements_;
};

inline void CheckInfo(lapack_int info, const char* if_positive = "the iteration did not converge") {
  if (info == LAPACK_WORK_MEMORY_ERROR) throw std::bad_alloc();
  if (info < 0) Fail(KR_ERROR_LINALG, "LAPACK refused its argument ", -info);
  if (info > 0) Fail(KR_ERROR_LINALG, if_positive);
}

// One position in the batch of a call.
struct Item {
  const KrCall& call;
  const KrValue* args;
  const KrValue* results;
  Sizes batch;
  int64_t index;

  // The tensor's last `rank` axes there. A vector is a column, and a number is 1 by 1.
  Matrix Of(const KrValue& value, int rank) const {
    const KrTensor* tensor = value.as.tensor;
    const int leading = RankOf(tensor) - rank;
    int64_t offset = 0;
    int64_t rest = index;
    for (int back = 1; back <= leading; ++back) {
      const int64_t size = batch[batch.size() - back].raw();
      if (tensor->dl.shape[leading - back] > 1)
        offset += rest % size * ByteStride(tensor, leading - back);
      rest /= size;
    }
    const Matrix first = rank == 2   ? FirstMatrix(tensor)
                         : rank == 1 ? RepeatedRow(tensor, 1).Transposed()
                                     : Matrix::Dense(kr_tensor_data(tensor), DTypeOf(tensor), 1, 1);
    return tensor->numel > 0 ? first.Shifted(offset) : first;
  }
  Matrix Input() const { return Of(args[0], 2); }
  Matrix Result(int i) const { return Of(results[i], RankOf(results[i].as.tensor) - batch.size()); }
  // Where a result of integers starts, if it has so many for each matrix.
  template <typename Integer>
  Integer* Integers(int i, int64_t count = 1) const {
    return DataOf<Integer>(results[i].as.tensor) + index * count;
  }
  // The second argument, which may be one vector.
  Matrix RightSides() const { return Of(args[1], std::min(RankOf(args[1].as.tensor), 2)); }

  // LAPACK's status is the last result of an operator that has one, and otherwise an error.
  void Report(lapack_int info, const char* failure) const {
    if (info < 0 || call.num_results == 1) return CheckInfo(info, failure);
    *Integers<int32_t>(call.num_results - 1) = info;
  }
};

// Gives LAPACK's status, which is positive if the matrix is singular.
template <typename T>
lapack_int FactorLu(Columns<T>& a, std::vector<lapack_int>& pivots) {
  pivots.resize(std::max(a.rows(), 1));
  return FactorLu(a.block(), pivots.data());
}

template <typename Routine>
void ForEachMatrix(KrCall& call, const KrValue* args, KrValue* results) {
  using Run = void (*)(const Item&);
  constexpr Run kRuns[] = {Routine::template Run<float>, Routine::template Run<double>,
                           Routine::template Run<std::complex<float>>,
                           Routine::template Run<std::complex<double>>};
  const Run run = kRuns[ComputeDType(call.promoted_dtype) - KR_DTYPE_FLOAT32];
  const Sizes x = ShapeOf(args[0].as.tensor);
  Sizes batch = x.first(x.size() - 2);
  if (call.num_args >= 2 && args[1].tag == KR_TENSOR) {  // Right-hand sides broadcast.
    const Sizes result = ShapeOf(results[0].as.tensor);
    batch = result.first(result.size() - std::min(RankOf(args[1].as.tensor), 2));
  }
  const int64_t elements = keyrail::Product(x.last(2)).raw();
  const int64_t work = 256 + elements * std::min<int64_t>(x.last(1)[0].raw(), 1024);
  if (work > kWorkPerThread) api->yield();
  ParallelFor(keyrail::Product(batch).raw(), work, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) run({call, args, results, batch, index});
  });
}

// `Routine::Run<T>(item)` is the work for one matrix.
template <typename Routine>
void RegisterRoutine(const Registrar& registrar, const char* op, int num_args) {
  registrar.DeviceKernel(op, kDevice, num_args, kKernel<ForEachMatrix<Routine>>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
