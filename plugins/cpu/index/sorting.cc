// Kernels that sort, search what is sorted, and treat tensors as sets.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "plugins/cpu/common/lines.h"
#include "plugins/cpu/index/order.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/nn/dense.h"
#include "plugins/cpu/pointwise/map.h"

namespace keyrail::cpu {
namespace {

constexpr int kSortCost = 16;
constexpr int64_t kBatch = 16;  // Searches that go in step, so that their loads overlap.

void Sort(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrDType dtype = ComputeDType(DTypeOf(in));
  const Lines lines(results[0].as.tensor, in, AxisOf(args[1], in));
  lines.ForEach(dtype, dtype, kSortCost, [&](void* y, const void* x, int64_t count) {
    SortRun(dtype, y, x, count, args[2].as.i != 0);
  });
}

void ArgSort(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const Lines lines(results[0].as.tensor, in, AxisOf(args[1], in));
  lines.ForEach(KR_DTYPE_INT64, DTypeOf(in), kSortCost, [&](void* y, const void* x, int64_t count) {
    ArgSortRun(DTypeOf(in), static_cast<int64_t*>(y), x, count, args[2].as.i != 0);
  });
}

// Leaves in `best` the indices of a run's first `best.size()` elements in the order of `precedes`.
// They form a heap whose top is the worst of them, which few later elements beat.
template <typename T, typename Precedes>
void FindBest(const void* run, int64_t count, std::span<int64_t> best, const Precedes& precedes) {
  const auto is_better = [&](int64_t i, int64_t j) {
    const auto a = ElementAt<T>(run, i);
    const auto b = ElementAt<T>(run, j);
    return precedes(a, b) || (i < j && !precedes(b, a));
  };
  std::iota(best.begin(), best.end(), 0);
  std::ranges::make_heap(best, is_better);
  auto worst = ElementAt<T>(run, best.front());
  const auto consider = [&](int64_t i) {
    if (!precedes(ElementAt<T>(run, i), worst)) return;
    std::ranges::pop_heap(best, is_better);
    best.back() = i;
    std::ranges::push_heap(best, is_better);
    worst = ElementAt<T>(run, best.front());
  };
  constexpr int kLanes = 16;
  int64_t i = std::ssize(best);
  for (; i + kLanes <= count; i += kLanes) {
    int beaten = 0;  // With no branch, the compiler compares them as vectors.
    for (int j = 0; j < kLanes; ++j) beaten += precedes(ElementAt<T>(run, i + j), worst) ? 1 : 0;
    for (int j = 0; j < kLanes && beaten > 0; ++j) consider(i + j);
  }
  for (; i < count; ++i) consider(i);
  std::ranges::sort_heap(best, is_better);
}

void TopK(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* in = args[0].as.tensor;
  const KrTensor* indices = results[1].as.tensor;
  if (indices->numel == 0) return;
  const Lines lines(indices, in, AxisOf(args[2], in));
  const int64_t k = lines.to().cols;
  const int64_t size = lines.from().cols;
  if (k > 64 && k > size / 32) LeaveToDecomposition("so many elements that a sort is quicker");
  const auto select = [&](const Matrix& to, const Matrix& from, Scratch& heap, Scratch& staged) {
    const Matrix x = StageInput(from, DTypeOf(in), staged);
    const std::span best(NewMatrix(KR_DTYPE_INT64, 1, k, heap).At<int64_t>(0), k);
    for (int64_t row = 0; row < x.rows; ++row) {
      VisitDType(DTypeOf(in), [&]<typename T>() {
        if constexpr (!kIsComplex<T>) {
          if (args[3].as.i != 0) {
            FindBest<T>(x.At(row), size, best, [](auto a, auto b) { return Before(b, a); });
          } else {
            FindBest<T>(x.At(row), size, best, [](auto a, auto b) { return Before(a, b); });
          }
          for (int64_t i = 0; i < k; ++i) {
            auto* index = to.At<int64_t>(row, i);
            *index = best[i];
            // Both results are row-major, so a value lies where its index does.
            T* value = DataOf<T>(results[0].as.tensor) + (index - DataOf<int64_t>(indices));
            std::memcpy(value, x.At(row, best[i]), sizeof(T));
          }
        }
      });
    }
  };
  const auto cost = static_cast<int>(std::min<int64_t>(size / k + kSortCost, 1 << 20));
  lines.ForEachBlock(std::clamp<int64_t>(256 * 1024 / size, 1, 16), cost, select);
}

// For each element of `sought`, calls `found(index, place)` with the number of leading positions
// out of `size` for which `precedes(position, element)` holds.
template <typename T, typename Precedes, typename Found>
void Bisect(const KrTensor* sought, int64_t size, const Precedes& precedes, const Found& found) {
  const void* data = DataOf<void>(sought);
  ParallelFor(sought->numel, kSortCost, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBatch) {
      const int64_t count = std::min(kBatch, end - first);
      int64_t places[kBatch] = {};
      for (int64_t rest = size; rest > 0; rest /= 2) {
        const int64_t step = rest - rest / 2;
        for (int64_t i = 0; i < count; ++i) {
          places[i] += step * precedes(places[i] + step - 1, ElementAt<T>(data, first + i));
        }
      }
      for (int64_t i = 0; i < count; ++i) found(first + i, places[i]);
    }
  });
}

// The sorter as int64, once each index has been seen to lie in range.
Tensor CheckedSorter(KrTensor* given) {
  Tensor sorter = RowMajor(given, KR_DTYPE_INT64);
  const int64_t size = given->numel;
  const bool is_signed = KindOf(DTypeOf(given)) == Kind::kSigned;
  for (const int64_t index : std::span(DataOf<int64_t>(sorter.get()), size)) {
    if (index >= size || index < 0) {
      Fail(KR_ERROR_INDEX, "the sorter's index ",
           is_signed ? Concat(index) : Concat(static_cast<uint64_t>(index)),
           " is out of range for size ", size);
    }
  }
  return sorter;
}

void SearchSorted(KrCall& call, const KrValue* args, KrValue* results) {
  const void* sorted = DataOf<void>(args[0].as.tensor);
  const int64_t size = args[0].as.tensor->numel;
  const bool right = StringOf(args[2]) == "right";
  const Tensor sorter = args[3].tag == KR_NONE ? Tensor() : CheckedSorter(args[3].as.tensor);
  const int64_t* order = sorter ? DataOf<int64_t>(sorter.get()) : nullptr;
  auto* out = DataOf<int64_t>(results[0].as.tensor);
  VisitDType(call.promoted_dtype, [&]<typename T>() {
    if constexpr (!kIsComplex<T>) {
      const auto precedes = [=](int64_t position, auto x) {
        if (order != nullptr) position = order[position];
        const auto element = ElementAt<T>(sorted, position);
        return right ? !Before(x, element) : Before(element, x);
      };
      Bisect<T>(args[1].as.tensor, size, precedes, [=](int64_t i, int64_t at) { out[i] = at; });
    }
  });
}

const void* SortedCopy(const KrTensor* x, Scratch& scratch) {
  void* sorted = scratch.Get(x->numel * x->itemsize);
  SortRun(DTypeOf(x), sorted, DataOf<void>(x), x->numel, /*descending=*/false);
  return sorted;
}

Tensor DenseOperand(const KrValue& operand, KrDType dtype, const KrDevice* device) {
  if (operand.tag == KR_TENSOR) return RowMajor(operand.as.tensor, dtype);
  Tensor scalar = NewTensor(device, MakeLayout(dtype, SizeVector()));
  StoreElement(operand, dtype, DataOf<void>(scalar.get()));
  return scalar;
}

void IsIn(KrCall& call, const KrValue* args, KrValue* results) {
  // Integers that promote to float64 would round, so their bits are compared instead.
  const KrDType left = ExactDType(args[0]);
  const KrDType right = ExactDType(args[1]);
  const bool by_bits =
      IsInexact(call.promoted_dtype) && left != KR_DTYPE_NONE && right != KR_DTYPE_NONE;
  const KrDType dtype = by_bits ? KR_DTYPE_INT64 : call.promoted_dtype;
  const Tensor sought = DenseOperand(args[0], dtype, results[0].as.tensor->device);
  const Tensor members = DenseOperand(args[1], dtype, sought->device);
  const void* data = DataOf<void>(sought.get());
  int64_t size = members->numel;
  const bool invert = args[2].as.i != 0;
  Scratch scratch;
  const void* sorted = SortedCopy(members.get(), scratch);
  if (by_bits && left != right) {  // No number with the top bit set is both signed and unsigned.
    const auto* first = static_cast<const int64_t*>(sorted);
    const int64_t* shared = std::lower_bound(first, first + size, 0);
    size -= shared - first;
    sorted = shared;
  }
  bool* out = DataOf<bool>(results[0].as.tensor);
  VisitDType(dtype, [&]<typename T>() {
    Bisect<T>(
        sought.get(), size, [=](int64_t at, auto x) { return Before(ElementAt<T>(sorted, at), x); },
        [=](int64_t i, int64_t at) {
          out[i] = (at < size && ElementAt<T>(sorted, at) == ElementAt<T>(data, i)) != invert;
        });
  });
}

// Where unique_all and its kin put each part. All but `values` may be null.
struct Distinct {
  KrTensor* values;
  KrTensor* indices;
  KrTensor* inverse;
  KrTensor* counts;
};

int64_t* AllocateIndices(KrTensor* result, const int64_t* shape) {
  if (result == nullptr) return nullptr;
  Check(api->result_allocate(result, shape));
  return DataOf<int64_t>(result);
}

void FindDistinct(const KrTensor* x, const Distinct& out) {
  const int64_t size = x->numel;
  Scratch scratch;
  // Sorting the elements themselves is quicker, and enough unless their positions are wanted.
  const void* data = out.inverse == nullptr ? SortedCopy(x, scratch) : DataOf<void>(x);
  int64_t* order = nullptr;
  if (out.inverse != nullptr) {
    order = reinterpret_cast<int64_t*>(scratch.Get(size * ItemSize(KR_DTYPE_INT64)));
    ArgSortRun(DTypeOf(x), order, data, size, /*descending=*/false);
  }
  const auto place = [=](int64_t i) { return order != nullptr ? order[i] : i; };
  VisitDType(DTypeOf(x), [&]<typename T>() {
    const auto is_new = [&](int64_t i) {
      return i == 0 || ElementAt<T>(data, place(i)) != ElementAt<T>(data, place(i - 1));
    };
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) count += is_new(i) ? 1 : 0;
    Check(api->result_allocate(out.values, &count));
    int64_t* indices = AllocateIndices(out.indices, &count);
    int64_t* inverse = AllocateIndices(out.inverse, x->dl.shape);
    int64_t* counts = AllocateIndices(out.counts, &count);
    T* values = DataOf<T>(out.values);
    // Another thread may be writing to `x`, so the second look must not outrun the first.
    for (int64_t i = 0, group = -1; i < size; ++i) {
      if (group + 1 < count && is_new(i)) {
        std::memcpy(values + ++group, static_cast<const T*>(data) + place(i), sizeof(T));
        if (indices != nullptr) indices[group] = place(i);
        if (counts != nullptr) counts[group] = 0;
      }
      if (inverse != nullptr) inverse[place(i)] = group;
      if (counts != nullptr) ++counts[group];
    }
  });
}

// The parameters say which result each part is, or 0 if the operator lacks it.
template <int kIndices, int kInverse, int kCounts>
void Unique(KrCall&, const KrValue* args, KrValue* results) {
  const auto part = [&](int index) { return index == 0 ? nullptr : results[index].as.tensor; };
  FindDistinct(RowMajor(args[0].as.tensor, DTypeOf(args[0].as.tensor)).get(),
               {results[0].as.tensor, part(kIndices), part(kInverse), part(kCounts)});
}

}  // namespace

void RegisterSorting(const Registrar& registrar) {
  registrar.DeviceKernel("sort", kDevice, 4, kKernel<Sort>, KR_KERNEL_STRIDED_RESULTS);
  registrar.DeviceKernel("argsort", kDevice, 4, kKernel<ArgSort>, KR_KERNEL_STRIDED_RESULTS);
  registrar.DeviceKernel("topk", kDevice, 4, kKernel<TopK>);
  registrar.DeviceKernel("searchsorted", kDevice, 4, kKernel<SearchSorted>, KR_KERNEL_CONTIGUOUS);
  registrar.DeviceKernel("isin", kDevice, 3, kKernel<IsIn>, KR_KERNEL_RAW_OPERANDS);
  registrar.DeviceKernel("unique_all", kDevice, 1, kKernel<Unique<1, 2, 3>>);
  registrar.DeviceKernel("unique_counts", kDevice, 1, kKernel<Unique<0, 0, 1>>);
  registrar.DeviceKernel("unique_inverse", kDevice, 1, kKernel<Unique<0, 1, 0>>);
  registrar.DeviceKernel("unique_values", kDevice, 1, kKernel<Unique<0, 0, 0>>);
}

}  // namespace keyrail::cpu
