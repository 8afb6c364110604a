#include "core/execute/staging.h"

#include "core/dispatch/arguments.h"
#include "core/dispatch/dispatch.h"
#include "core/execute/rules.h"
#include "core/tensor/tensor.h"
#include "keyrail/sdk/format.h"

namespace keyrail::core {
namespace {

// Whether nothing else can see the tensor's memory, and it is laid out as planned.
bool CanAdopt(const KrTensor* made, const KrTensor* planned) {
  return kr_use_count(&made->object) == 1 && kr_use_count(&made->storage->object) == 1 &&
         (made->storage->flags & KR_STORAGE_IMPORTED) == 0 && made->layout.offset == 0 &&
         made->storage->nbytes == planned->storage->nbytes && SameStrides(made, planned);
}

void Conform(const KrValue& made, const KrValue& planned, uint64_t tags) {
  const auto reject = [&] {
    Fail(KR_ERROR_VALUE, "a kernel gave ", FormatValue(made), " where the shape rule says ",
         FormatValue(planned));
  };
  if (made.tag != planned.tag || (made.tag == KR_LIST && made.count != planned.count)) reject();
  for (size_t i = 0; i < ItemsOf(made).size(); ++i) {
    Conform(made.as.items[i], planned.as.items[i], tags);
  }
  if (made.tag != KR_TENSOR) return;

  KrTensor* source = made.as.tensor;
  KrTensor* result = planned.as.tensor;
  if (DTypeOf(source) != DTypeOf(result) || RankOf(source) != RankOf(result)) reject();
  // If only the destination of an out= form is on the device, host scalars give a host scalar.
  const bool crosses = source->device != result->device;
  if (crosses &&
      ((tags & KR_OP_HOST_SCALARS) == 0 || RankOf(source) != 0 || !IsHost(source->device))) {
    Fail(KR_ERROR_VALUE, "a kernel gave a tensor on ", source->device->label,
         " where the shape rule says ", result->device->label);
  }
  if (!HasData(source)) Fail(KR_ERROR_VALUE, "a kernel gave a tensor with no data");
  if ((tags & KR_OP_DYNAMIC_SHAPE) != 0) {
    const Tensor sized = MakeTensor(result->device, MakeLayout(DTypeOf(source), ShapeOf(source)),
                                    KR_STORAGE_NO_DATA);
    SetView(result, sized->storage, sized->layout, 0);
  }
  if (!Known(Equal(ShapeOf(source), ShapeOf(result)))) reject();
  if (crosses) {
    AllocateResult(result);
    CopyBytes(result->storage, 0, source->storage, source->dl.byte_offset, source->itemsize);
  } else if (CanAdopt(source, result)) {
    SetView(result, source->storage, result->layout, 0);
  } else {
    AllocateResult(result);
    CopyInto(result, made);
  }
  result->storage->version = 0;
}

}  // namespace

void CopyInto(KrTensor* to, const KrValue& from) {
  const KrValue args[] = {kr_tensor(to), from};
  KrValue no_results[1];
  Check(Call(HostCopyOp(), args, 2, no_results));
}

Tensor RowMajorCopy(const KrValue& from, const KrDevice* device, KrDType dtype, Sizes shape) {
  Tensor copy = MakeTensor(device, MakeLayout(dtype, shape));
  CopyInto(copy.get(), from);
  return copy;
}

Tensor RowMajorCopy(KrTensor* from) {
  return RowMajorCopy(kr_tensor(from), from->device, DTypeOf(from), ShapeOf(from));
}

bool SameStrides(const KrTensor* a, const KrTensor* b) {
  for (int i = 0; i < RankOf(a); ++i) {
    if (a->layout.shape[i] > 1 && a->layout.strides[i] != b->layout.strides[i]) return false;
  }
  return true;
}

void RunAndConform(const Kernel& kernel, const DispatchTable& table, HostCall& call,
                   const KrValue* args, KrValue* results) {
  const Schema& schema = *table.schema;
  Results made(call.num_results);
  RunKernel(kernel, call, args, made.data());
  CheckResultTypes(schema, made.data());
  for (int i = 0; i < call.num_results; ++i) {
    if (table.rule == nullptr || schema.results[i].type != KR_TYPE_TENSOR) {
      ReleaseValue(results[i]);
      results[i] = made.Take(i).Release();
    } else if (schema.results[i].alias < 0) {
      Conform(made[i], results[i], schema.tags);
    }
  }
}

}  // namespace keyrail::core
