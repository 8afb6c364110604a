// In-place views that may change a tensor's storage, and so have no form that returns a view.

#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"

namespace keyrail::ops {
namespace {

// The size of a storage that holds `shape`, row-major, from x's offset. Fails for a bad shape.
Size BytesToHold(const KrTensor* x, Sizes shape) {
  const KrLayout layout = MakeLayout(DTypeOf(x), shape, {}, x->layout.offset);
  const Tensor dataless = NewTensor(x->device, layout, KR_STORAGE_NO_DATA);
  return dataless->numel == 0 ? 0 : dataless->storage->nbytes;
}

void ResizeRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  const SizeVector shape = SizeVector::Of(args[1]);
  BytesToHold(x, shape);
  if ((x->flags & KR_TENSOR_READ_ONLY) != 0) {
    Fail(KR_ERROR_VALUE, "cannot resize a read-only tensor of shape ", ShapeOf(x));
  }
  results[0] = Value::Copy(args[0]).Release();
}

void Resize(KrCall&, const KrValue* args, KrValue*) {
  KrTensor* x = args[0].as.tensor;
  const SizeVector shape = SizeVector::Of(args[1]);
  if (Guard(Equal(shape, ShapeOf(x)))) return;
  const Size had = x->storage->nbytes;
  Check(api->storage_grow(x->storage, BytesToHold(x, shape).raw()));
  if (HasData(x)) {
    const SizeVector added = {Size(x->storage->nbytes) - had};
    Assign(NewView(x, MakeLayout(KR_DTYPE_UINT8, added, {}, had)).get(), kr_int(0));
  }
  const KrLayout layout = MakeLayout(DTypeOf(x), shape, {}, x->layout.offset);
  Check(api->tensor_set_view(x, x->storage, &layout, 0));
}

Tensor ResizeAs(const KrValue* args) {
  return "resize_"_op(args[0], SizeList(ShapeOf(args[1].as.tensor)));
}

void SetRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrDType own = DTypeOf(args[0].as.tensor);
  const KrDType other = DTypeOf(args[1].as.tensor);
  if (own != other) {
    Fail(KR_ERROR_TYPE, "cannot make a ", DTypeName(own), " tensor a view of a ", DTypeName(other),
         " one");
  }
  results[0] = Value::Copy(args[0]).Release();
}

void Set(KrCall&, const KrValue* args, KrValue*) {
  const KrTensor* source = args[1].as.tensor;
  Check(api->tensor_set_view(args[0].as.tensor, source->storage, &source->layout,
                             source->flags & KR_TENSOR_READ_ONLY));
}

}  // namespace

void DefineResizing(const Registrar& registrar) {
  Define(registrar, {.schema = "resize_(Tensor(a!) x, SymInt[] shape) -> Tensor(a!)",
                     .doc = "Unless `x` has that shape, makes it a row-major view of that shape "
                            "from the same offset. Its storage grows, with zeros, if it has to.",
                     .tags = KR_OP_IN_PLACE_VIEW,
                     .rule = kKernel<ResizeRule>,
                     .generic = kKernel<Resize>,
                     .python = "Tensor"});
  Define(registrar, {.schema = "resize_as_(Tensor(a!) x, Tensor other) -> Tensor(a!)",
                     .doc = "`resize_` to the shape of `other`.",
                     .tags = KR_OP_IN_PLACE_VIEW | KR_OP_CROSS_DEVICE,
                     .decomposition = kReturns<ResizeAs>,
                     .python = "Tensor"});
  Define(registrar, {.schema = "set_(Tensor(a!) x, Tensor source) -> Tensor(a!)",
                     .doc = "Makes `x` a view of the same elements as `source`. PyTorch's `set_`.",
                     .tags = KR_OP_IN_PLACE_VIEW,
                     .rule = kKernel<SetRule>,
                     .generic = kKernel<Set>,
                     .python = "Tensor"});
}

}  // namespace keyrail::ops
