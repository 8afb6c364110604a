// The innermost loops. They see only dense runs of one dtype, and are compiled once for each
// instruction set. Kernels cut tensors of any layout and dtype into such runs.
#pragma once

#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "libs/loops/matrix.h"

// libs/pointwise/operators.h has the enumerators. The vector loops go by names instead, so that a
// change to that table does not compile them again.
namespace keyrail::pointwise {
enum class Map : uint8_t;
}  // namespace keyrail::pointwise

namespace keyrail::loops {

// The dtype in which arithmetic on `dtype` is done.
constexpr KrDType ComputeDType(KrDType dtype) {
  return IsHalf(dtype) || IsFloat8(dtype) ? KR_DTYPE_FLOAT32 : dtype;
}

using pointwise::Map;

// out[i] = f(in[0][i], in[1][i], ...). If bit k of `repeated` is set, in[k] is one element that
// stands for them all. `out` may be one of the inputs.
using MapLoop = void (*)(void* out, const void* const* in, uint32_t repeated, int64_t count);

using ConvertLoop = void (*)(void* to, const void* from, int64_t count);

// Copies between matrices of one shape and item size, with any strides.
using CopyLoop = void (*)(const Matrix& to, const Matrix& from);

enum class Fold { kSum, kMax, kMin, kArgMax, kArgMin, kCount };

// Results of a fold so far. Only kArgMax and kArgMin use `positions`.
struct Partials {
  void* values;
  int64_t* positions;
};

struct FoldLoops {
  // One result for each row, or for each column, of a matrix that has dense rows and is not empty.
  // Positions count from `first`. `columns` takes at most kMaxFoldedRows rows.
  void (*rows)(const Matrix& in, int64_t first, Partials out);
  void (*columns)(const Matrix& in, int64_t first, Partials out);
  void (*merge)(Partials earlier, Partials later, int64_t count);  // Into `earlier`.
};
inline constexpr int64_t kMaxFoldedRows = 16;

// c = a b, or c += a b. Unless a comment differs, all three have dense rows. None is empty.
using ProductLoop = void (*)(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate);

// Memory delivers most when several long runs are read side by side. So the streaming loops cut b
// into this many bands, and take one line from each at a time.
inline constexpr int kStreams = 8;
// The columns that the bands leave over are one last place.
inline int64_t PlacesInBands(const Matrix& b) { return b.cols / kStreams + 1; }

// By the dtype of b. A half type has only the streaming loops, and its c and a are float32.
struct ProductLoops {
  // For a `b` that is in the cache. Meanwhile it fetches `upcoming`, which may be empty.
  void (*panel)(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate,
                const Matrix& upcoming);
  int64_t panel_cols;  // The width of `b` that suits it best.
  // These three read `b` from memory just once, for an `a` of few rows.
  ProductLoop stream_rows;
  ProductLoop stream_columns;  // `b` has dense columns.
  // The same, for the places from `begin` to `end` of each band. So threads that share a product
  // each follow long streams.
  void (*stream_bands)(const Matrix& c, const Matrix& a, const Matrix& b, bool accumulate,
                       int64_t begin, int64_t end);
  // Takes large products, and all of them if there is no `panel`.
  ProductLoop general;
};

// Each works on one row. `out` and `in` do not overlap.
struct LayerLoops {
  void (*softmax)(void* out, const void* in, int64_t count);
  void (*log_softmax)(void* out, const void* in, int64_t count);
  // The softmax of scale * scores + bias, or zeros if all of those are -inf. `bias` may be null.
  void (*attention_weights)(void* scores, const void* bias, double scale, int64_t count);
  // `weight` and `bias` may be null.
  void (*layer_norm)(void* out, const void* in, const void* weight, const void* bias, double eps,
                     int64_t count);
  // (in - mean) * scale + bias, where the three are runs, or single elements if `repeated`.
  void (*standardize)(void* out, const void* in, const void* const* mean_scale_bias, bool repeated,
                      int64_t count);
  // *start + weights[0] * rows[0] + weights[1] * rows[1] + ..., in that order.
  void (*weighted_sum)(void* out, const void* start, const void* const* rows, const void* weights,
                       int64_t num_rows, int64_t count);
  // The sum, in order, of the dense rows of `table` that `count` picks name, each times its weight
  // if there are weights. The picks up to `foreseen` are valid too, and are fetched ahead.
  void (*sum_of_rows)(void* out, const Matrix& table, const int64_t* picks, const void* weights,
                      int64_t count, int64_t foreseen);
};

// Writes Philox's blocks for the positions from `first` on. `count` is a multiple of kPhiloxBatch.
using PhiloxLoop = void (*)(void* blocks, uint64_t seed, uint64_t draw, uint64_t first,
                            int64_t count);
inline constexpr int64_t kPhiloxBatch = 16;

// The loops for one instruction set, by the dtype in which they compute. Null where there is none.
struct Loops {
  MapLoop& map(std::string_view op, KrDType dtype) { return maps[row_named(op)][dtype]; }
  MapLoop map(Map op, KrDType dtype) const { return maps[static_cast<int>(op)][dtype]; }
  FoldLoops& fold(Fold op, KrDType dtype) { return folds[static_cast<int>(op)][dtype]; }
  const FoldLoops& fold(Fold op, KrDType dtype) const { return folds[static_cast<int>(op)][dtype]; }

  const char* target;
  int (*row_named)(std::string_view op);
  MapLoop maps[UINT8_MAX + 1][kNumDTypes];
  FoldLoops folds[static_cast<int>(Fold::kCount)][kNumDTypes];
  ConvertLoop convert[kNumDTypes][kNumDTypes];  // To, from; for two different dtypes.
  CopyLoop copy[kNumDTypes];
  ProductLoops product[kNumDTypes];
  LayerLoops layer[kNumDTypes];
  PhiloxLoop philox;
};

// A table for each instruction set that was compiled and that this processor has, best first.
// `amend`, unless null, may add loops of the caller's to each. `target` is one of Highway's.
std::vector<Loops> SupportedLoops(void (*amend)(int64_t target, Loops& loops) = nullptr);

// The table in use. Each plugin that links this library has its own, and sets it before any use.
inline std::atomic<const Loops*> active_loops = nullptr;
inline const Loops& ActiveLoops() { return *active_loops.load(std::memory_order_acquire); }

// Between matrices of one shape that do not overlap, with any strides and dtypes.
void CopyMatrix(const Matrix& to, const Matrix& from);

void FillWithZeros(const Matrix& to);

// Each file of loops fills in its own. `target` is one of Highway's.
void AddScalarLoops(Loops& loops);

void AddArithmeticLoops(int64_t target, Loops& loops);
void AddComparisonLoops(int64_t target, Loops& loops);
void AddElementaryLoops(int64_t target, Loops& loops);
void AddTranscendentalLoops(int64_t target, Loops& loops);
void AddPiecewiseLoops(int64_t target, Loops& loops);
void AddCopyLoops(int64_t target, Loops& loops);
void AddFoldLoops(int64_t target, Loops& loops);
void AddProductLoops(int64_t target, Loops& loops);
void AddLayerLoops(int64_t target, Loops& loops);
void AddComplexLoops(int64_t target, Loops& loops);
void AddPhiloxLoop(int64_t target, Loops& loops);

}  // namespace keyrail::loops
