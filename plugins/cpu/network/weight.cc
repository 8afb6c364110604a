#include "plugins/cpu/network/weight.h"

#include <atomic>

namespace keyrail::cpu::network {
namespace {

// A copy doubles a weight's memory, which a large model cannot afford, and gains least by.
constexpr int64_t kMostPackedBytes = int64_t{1} << 30;
constexpr int64_t kFewestRelaidElements = 1024;

std::atomic<int64_t> packed_bytes = 0;

// Whole cache lines, which for a matrix of several strips fall into every set of a cache in turn.
int64_t PackedStride(int64_t outputs) {
  if (outputs <= kStrip) return CeilDiv(outputs, kFewestCols) * kFewestCols;
  return OddLines(outputs * kFloatBytes) / kFloatBytes;
}

Matrix PackedIn(const Storage& memory, const WeightLayout& layout) {
  return FloatMatrix(static_cast<float*>(memory->data), layout.depth(), layout.outputs(),
                     PackedStride(layout.outputs()));
}

// The stride of these axes as one, from the outermost to the innermost, if they have one.
std::optional<int64_t> JointStride(const WeightLayout& layout, std::initializer_list<int> axes) {
  Nest<1> nest;
  for (const int axis : axes) nest.Push({layout.shape[axis], {layout.strides[axis]}});
  nest.Coalesce();
  if (nest.rank() > 1) return {};
  return nest.TakeInnermost().strides[0];
}

void PackFilters(const Matrix& to, const float* from, const WeightLayout& layout) {
  constexpr int64_t kInputsAtOnce = 16;
  const auto [outputs, inputs, down, across] = layout.shape;
  const auto [output_stride, input_stride, row_stride, col_stride] = layout.strides;
  const int64_t taps = layout.taps();
  const std::optional<int64_t> joint = JointStride(layout, {1, 2, 3});
  const int64_t piles = CeilDiv(inputs, kInputsAtOnce);
  const auto copy = [&](int64_t begin, int64_t end) {
    Scratch scratch;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t output = i / piles * kStrip;
      const int64_t input = i % piles * kInputsAtOnce;
      const int64_t cols = std::min(kStrip, outputs - output);
      const int64_t rows = std::min(kInputsAtOnce, inputs - input);
      const float* first = from + output * output_stride + input * input_stride;
      // The usual order of a filter's elements transposes as one block, and is dealt out after.
      const Matrix block =
          joint ? DenseCopy(FloatMatrix(first, rows * taps, cols, *joint, output_stride), kFloat,
                            scratch)
                : Matrix{};
      for (int64_t tap = 0; tap < taps; ++tap) {
        CopyMatrix(to.Block(tap * inputs + input, output, rows, cols),
                   joint
                       ? FloatMatrix(block.At<float>(tap), rows, cols, taps * cols)
                       : FloatMatrix(first + tap / across * row_stride + tap % across * col_stride,
                                     rows, cols, input_stride, output_stride));
      }
    }
  };
  ParallelFor(CeilDiv(outputs, kStrip) * piles, 2 * kStrip * kInputsAtOnce * taps, copy);
}

void PackMatrix(const Matrix& to, const Matrix& from) {
  constexpr int64_t kRowsAtOnce = 256;
  const int64_t down = CeilDiv(to.rows, kRowsAtOnce);
  const auto copy = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto block = [&](const Matrix& m) {
        return m.Block(i % down * kRowsAtOnce, i / down * kStrip, kRowsAtOnce, kStrip);
      };
      CopyMatrix(block(to), block(from));
    }
  };
  ParallelFor(down * CeilDiv(to.cols, kStrip), 2 * std::min(kRowsAtOnce, to.rows) * kStrip, copy);
}

// All the ways in which a storage that Keyrail owns can change.
struct Stamp {
  static Stamp Of(const KrStorage* storage) {
    return {__atomic_load_n(&storage->version, __ATOMIC_RELAXED),
            __atomic_load_n(&storage->uncounted_writes, __ATOMIC_RELAXED)};
  }
  bool operator==(const Stamp&) const = default;

  uint64_t version;
  uint64_t uncounted_writes;
};

}  // namespace

// One view of a storage, packed. The plans of a graph for all sizes, and other graphs, share it.
struct SharedPacking {
  SharedPacking(const WeightLayout& how, int64_t where) : layout(how), offset(where) {}
  SharedPacking(const SharedPacking&) = delete;
  SharedPacking& operator=(const SharedPacking&) = delete;
  ~SharedPacking() { Replace(nullptr); }

  // The caller holds the mutex, and lets go of what it gets afterwards.
  Storage Replace(Storage packed) {
    packed_bytes += (packed ? packed->nbytes : 0) - (memory ? memory->nbytes : 0);
    return std::exchange(memory, std::move(packed));
  }

  const WeightLayout layout;
  const int64_t offset;
  std::mutex mutex;
  std::optional<Stamp> stamp;  // At the last run.
  Storage memory;              // Null until two runs in a row have found the same stamp.
};

namespace {

// A storage's attachment.
struct Packings {
  static constexpr char kTypeName[] = "packed weights";

  Packings() = default;
  Packings(const Packings&) = delete;
  Packings& operator=(const Packings&) = delete;
  // The copies go with their original, even if a graph still remembers them.
  ~Packings() {
    for (const auto& weak : all) {
      if (const auto packing = weak.lock()) {
        Storage dropped;
        const std::lock_guard lock(packing->mutex);
        dropped = packing->Replace(nullptr);
      }
    }
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<SharedPacking>> all;
};

std::shared_ptr<SharedPacking> PackingOf(KrTensor* tensor, const WeightLayout& layout) {
  static KrObject* const owner = MakeObject<Packings>().Release();
  Value slot = GetAttachment(tensor->storage, owner);
  if (slot->tag != KR_OBJECT) {
    slot = Value(MakeObject<Packings>());
    SetAttachment(tensor->storage, owner, *slot);
  }
  auto& packings = Unwrap<Packings>(slot->as.object);
  const std::lock_guard lock(packings.mutex);
  std::erase_if(packings.all, [](const auto& weak) { return weak.expired(); });
  for (const auto& weak : packings.all) {
    auto packing = weak.lock();
    if (packing && packing->layout == layout && packing->offset == tensor->layout.offset) {
      return packing;
    }
  }
  auto packing = std::make_shared<SharedPacking>(layout, tensor->layout.offset);
  packings.all.push_back(packing);
  return packing;
}

// With no data if the tensor is no matrix.
Matrix AsItLies(const KrTensor* tensor, const WeightLayout& layout) {
  const std::optional<int64_t> stride = JointStride(layout, {2, 3, 1});
  if (!stride) return {};
  return FloatMatrix(DataOf<float>(tensor), layout.depth(), layout.outputs(), *stride,
                     layout.strides[0]);
}

Matrix PackInto(Storage& memory, const KrTensor* tensor, const WeightLayout& layout) {
  NewFloats(layout.depth() * PackedStride(layout.outputs()), memory);
  const Matrix to = PackedIn(memory, layout);
  const Matrix from = AsItLies(tensor, layout);
  from.data != nullptr ? PackMatrix(to, from) : PackFilters(to, DataOf<float>(tensor), layout);
  return to;
}

void WeightStrides(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const std::string_view op = args[0].tag == KR_OP ? args[0].as.op->name : "";
  const KrTensor* weight = args[2].as.tensor;
  results[0] = kr_none();
  if ((op != "linear" && op != "matmul" && op != "conv2d") || args[1].as.i != 1 ||
      (weight->flags & KR_TENSOR_SYMBOLIC) != 0 || DTypeOf(weight) != kFloat ||
      RankOf(weight) != (op == "conv2d" ? 4 : 2) || weight->numel < kFewestRelaidElements) {
    return;
  }
  const WeightLayout layout = WeightLayout::Of(weight->layout, op == "matmul");
  if (layout.outputs() < kFewestCols) return;
  const int64_t stride = PackedStride(layout.outputs());
  const int64_t tap = stride * layout.inputs();
  const SizeVector strides = op == "conv2d"   ? SizeVector{1, stride, tap * layout.shape[3], tap}
                             : op == "linear" ? SizeVector{1, stride}
                                              : SizeVector{stride, 1};
  results[0] = Value::Copy(SizeList(strides)).Release();
}

}  // namespace

WeightLayout WeightLayout::Of(const KrLayout& layout, bool has_inputs_first) {
  WeightLayout found = {{1, 1, 1, 1}, {}};
  for (int i = 0; i < layout.ndim; ++i) {
    const int axis = has_inputs_first ? 1 - i : i;
    found.shape[axis] = layout.shape[i];
    found.strides[axis] = layout.shape[i] > 1 ? layout.strides[i] : 0;
  }
  return found;
}

Weight::Weight(GraphView graph, const Layer& layer)
    : value_(layer.weight),
      layout_(WeightLayout::Of(graph.ValueAt(value_).layout, layer.has_inputs_first)),
      is_cacheable_((graph.ValueAt(value_).flags & KR_VALUE_CACHEABLE) != 0) {}

// A weight that is being trained changes between all runs, so it never gets a lasting copy.
Storage Weight::FindPacked(KrTensor* tensor) const {
  const KrStorage* storage = tensor->storage;
  std::shared_ptr<SharedPacking> packing;
  if ((storage->flags & KR_STORAGE_IMPORTED) == 0 &&
      __atomic_load_n(&storage->pins, __ATOMIC_ACQUIRE) == 0) {
    packing = PackingOf(tensor, layout_);
  }
  {
    std::shared_ptr<SharedPacking> earlier;
    const std::lock_guard lock(mutex_);
    earlier = std::exchange(packing_, packing);
  }
  if (!packing) return nullptr;
  const Stamp stamp = Stamp::Of(storage);
  Storage memory;
  {
    const std::lock_guard lock(packing->mutex);
    if (std::exchange(packing->stamp, stamp) != stamp) {
      memory = packing->Replace(nullptr);
      return nullptr;
    }
    if (packing->memory) return packing->memory;
  }
  if (packed_bytes + tensor->numel * kFloatBytes > kMostPackedBytes) return nullptr;
  PackInto(memory, tensor, layout_);
  Storage dropped;
  const std::lock_guard lock(packing->mutex);
  if (packing->stamp == stamp) dropped = packing->Replace(memory);
  return memory;
}

Matrix Weight::Find(KrTensor* const* tensors, Storage& memory) const {
  KrTensor* tensor = tensors[value_];
  const Matrix matrix = AsItLies(tensor, layout_);
  if (matrix.data != nullptr && matrix.HasDenseRows()) return matrix;
  if (is_cacheable_) memory = FindPacked(tensor);
  if (memory) return PackedIn(memory, layout_);
  return matrix.data != nullptr ? matrix : PackInto(memory, tensor, layout_);
}

Matrix Weight::Pack(const Matrix& found, Storage& memory) const {
  Storage packed;
  NewFloats(found.rows * PackedStride(found.cols), packed);
  PackMatrix(PackedIn(packed, layout_), found);
  memory = std::move(packed);
  return PackedIn(memory, layout_);
}

Matrix Weight::FindDense(KrTensor* const* tensors, Storage& memory) const {
  const Matrix found = Find(tensors, memory);
  return found.HasDenseRows() ? found : Pack(found, memory);
}

void RegisterWeightStrides(const Registrar& registrar) {
  registrar.Service("cpu::weight_strides(Any op, int argument, Tensor weight) -> Any",
                    kKernel<WeightStrides>,
                    "The strides with which a compiled graph reads that argument of the operator "
                    "best, or none if it does not matter.");
}

}  // namespace keyrail::cpu::network
