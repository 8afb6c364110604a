// A matrix product with misaligned operands, such as the weights in GPT-2's mapped checkpoint.
//
// No tensor is misaligned, and every kernel relies on that. So such an operand comes as bytes, in a
// uint8 tensor with one more axis, and only this file's kernel ever sees it as numbers.
#include <atomic>

#include "plugins/cpu/fusion/overrides.h"
#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/products.h"

namespace keyrail::cpu {
namespace {

bool IsBytes(const KrTensor* x) { return DTypeOf(x) == KR_DTYPE_UINT8; }
KrDType DTypeIn(const KrValue* args) { return static_cast<KrDType>(args[3].as.i); }

// A tensor with no data, and the dtype and shape of the numbers in `x`.
Tensor Describe(const KrTensor* x, KrDType dtype) {
  const Sizes shape = ShapeOf(x);
  if (!IsBytes(x)) return NewTensor(x->device, MakeLayout(DTypeOf(x), shape), KR_STORAGE_NO_DATA);
  if (shape.size() == 0 || !Require(shape[shape.size() - 1] == ItemSize(dtype))) {
    Fail(KR_ERROR_VALUE, "the last axis of shape ", shape, " does not hold one ", DTypeName(dtype));
  }
  return NewTensor(x->device, MakeLayout(dtype, shape.first(shape.size() - 1)), KR_STORAGE_NO_DATA);
}

void Rule(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor x1 = Describe(args[0].as.tensor, DTypeIn(args));
  Tensor x2 = Describe(args[1].as.tensor, DTypeIn(args));
  const bool biased = args[2].tag != KR_NONE;
  if (biased) {
    const Sizes shape = ShapeOf(x2.get());
    if (shape.size() != 2) Fail(KR_ERROR_VALUE, "a bias needs a matrix, not shape ", shape);
    const SizeVector transposed = {shape[1], shape[0]};
    x2 = NewTensor(x2->device, MakeLayout(DTypeOf(x2.get()), transposed), KR_STORAGE_NO_DATA);
  }
  const KrValue operands[] = {Borrow(x1), Borrow(x2), args[2]};
  Check(api->infer((biased ? "linear"_op : "matmul"_op).get(), operands, nullptr, results));
}

// The numbers in `x`, copied if they are bytes.
Tensor Aligned(KrTensor* x, KrDType dtype) {
  if (!IsBytes(x)) return Tensor::Share(x);
  const int rank = RankOf(x);
  // Bytes are slow to transpose.
  if (rank > 2 && Known(StridesOf(x)[rank - 3] < StridesOf(x)[rank - 2])) {
    return "swapaxes"_op(Aligned("swapaxes"_op(x, -3, -2).get(), dtype), -2, -1);
  }
  return "squeeze"_op("view_dtype"_op("copy"_op(x), kr_dtype(dtype)), Borrow({kr_int(-1)}));
}

void Decompose(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const Tensor x1 = Aligned(args[0].as.tensor, DTypeIn(args));
  const Tensor x2 = Aligned(args[1].as.tensor, DTypeIn(args));
  Tensor y = args[2].tag == KR_NONE ? "matmul"_op(x1, x2)
                                    : "linear"_op(x1, "swapaxes"_op(x2, 0, 1), args[2]);
  results[0] = kr_tensor(y.Release());
}

// The numbers in `x`, where they lie.
Tensor InPlace(KrTensor* x, KrDType dtype) {
  if (!IsBytes(x)) return Tensor::Share(x);
  const int last = RankOf(x) - 1;
  const int64_t size = ItemSize(dtype);
  bool is_whole = x->dl.strides[last] == 1 && x->layout.offset % size == 0;
  SizeVector strides;
  for (int i = 0; i < last; ++i) {
    is_whole = is_whole && x->dl.strides[i] % size == 0;
    strides.push_back(x->dl.strides[i] / size);
  }
  if (!is_whole) Fail(KR_ERROR_DECLINED, "the bytes do not lie as whole elements do");
  return NewView(x, MakeLayout(dtype, ShapeOf(x).first(last), strides, x->layout.offset / size));
}

bool AreProductsOverridden() {
  static std::atomic<uint64_t> last_version_without = 0;
  const uint64_t version = api->registry_version();
  if (last_version_without.load(std::memory_order_relaxed) == version) return false;
  if (KernelOwnerOf("matmul"_op.get()) == KernelOwner::kAnother ||
      KernelOwnerOf("linear"_op.get()) == KernelOwner::kAnother)
    return true;
  last_version_without.store(version, std::memory_order_relaxed);
  return false;
}

void Compute(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  if (AreProductsOverridden()) Fail(KR_ERROR_DECLINED, "matmul or linear is overridden");
  const Tensor x1 = InPlace(args[0].as.tensor, DTypeIn(args));
  const Tensor x2 = InPlace(args[1].as.tensor, DTypeIn(args));
  MultiplyInto(results[0].as.tensor, x1.get(), x2.get(), TensorOf(args[2]));
}

}  // namespace

void RegisterMisaligned(const Registrar& registrar) {
  constexpr char kName[] = "cpu::matmul_of_bytes";
  registrar.Define(
      "cpu::matmul_of_bytes(Tensor x1, Tensor x2, Tensor? bias, DType dtype) -> Tensor",
      "x1 @ x2 + bias. An operand of uint8 holds the bytes of one dtype along its last axis, at "
      "any address.");
  registrar.Register(KR_ROLE_RULE, kName, nullptr, kKernel<Rule>);
  registrar.Register(KR_ROLE_DECOMPOSITION, kName, nullptr, kKernel<Decompose>);
  registrar.DeviceKernel(kName, kDevice, 4, kKernel<Compute>, KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
