// What the program itself reads from a tensor, or demands of it. They are operators so that modes
// see them.

#include <cstring>

#include "keyrail/sdk/element.h"
#include "libs/failed_check/failed_check.h"
#include "plugins/ops/common/assign.h"
#include "plugins/ops/common/calls.h"
#include "plugins/ops/common/definition.h"
#include "plugins/ops/common/promotion.h"

namespace keyrail::ops {
namespace {

void ItemRule(KrCall&, const KrValue* args, KrValue*) {
  const KrTensor* x = args[0].as.tensor;
  if (!Require(Size(x->numel) == 1)) {
    Fail(KR_ERROR_VALUE, "only a tensor of one element is a number; this one has shape ",
         ShapeOf(x));
  }
}

void Item(KrCall&, const KrValue* args, KrValue* results) {
  const Tensor x = MoveTo(args[0].as.tensor, api->device_host());
  results[0] = LoadElement(DTypeOf(x.get()), kr_tensor_data(x.get())).Release();
}

void ReadDataRule(KrCall&, const KrValue* args, KrValue* results) {
  const KrTensor* x = args[0].as.tensor;
  results[0] = kr_tensor(
      NewTensor(api->device_host(), MakeLayout(DTypeOf(x), ShapeOf(x)), KR_STORAGE_NO_DATA)
          .Release());
}

void ReadData(KrCall&, const KrValue* args, KrValue* results) {
  Assign(results[0].as.tensor, args[0]);
}

void CheckAllRule(KrCall&, const KrValue* args, KrValue*) {
  const KrTensor* condition = args[0].as.tensor;
  if (DTypeOf(condition) != KR_DTYPE_BOOL) {
    Fail(KR_ERROR_TYPE, "the condition must be bool, not ", DTypeName(DTypeOf(condition)));
  }
  if (const KrTensor* values = TensorOf(args[2]); values != nullptr) {
    CheckKind(DTypeOf(values), kBools | kIntegers | kFloats);
    if (!Require(Equal(ShapeOf(values), ShapeOf(condition)))) {
      Fail(KR_ERROR_VALUE, "values of shape ", ShapeOf(values),
           " do not match a condition of shape ", ShapeOf(condition));
    }
  }
  failed_check::CodeOf(args[3]);
}

Tensor RowMajorOnHost(KrTensor* x) { return Contiguous(MoveTo(x, api->device_host()).get()); }

// It waits for a device that has no kernel of its own.
void CheckAll(KrCall&, const KrValue* args, KrValue*) {
  if (args[0].as.tensor->numel == 0) return;
  const Tensor condition = RowMajorOnHost(args[0].as.tensor);
  const auto* first = static_cast<const char*>(kr_tensor_data(condition.get()));
  const auto* failed = static_cast<const char*>(std::memchr(first, 0, condition->numel));
  if (failed == nullptr) return;
  const KrErrorCode code = failed_check::CodeOf(args[3]);
  if (args[2].tag == KR_NONE) Fail(code, StringOf(args[1]));
  const Tensor values = RowMajorOnHost(args[2].as.tensor);
  const char* element =
      static_cast<const char*>(kr_tensor_data(values.get())) + (failed - first) * values->itemsize;
  Fail(code, failed_check::Describe(StringOf(args[1]), DTypeOf(values.get()), element));
}

}  // namespace

void DefineHostReads(const Registrar& registrar) {
  const auto define = [&](const char* schema, const char* doc, uint64_t tags, KrKernel rule,
                          KrKernel generic) {
    Define(registrar, {schema, doc, tags, 0, rule, nullptr, generic});
  };
  Define(registrar,
         {.schema = "item(Tensor x) -> Scalar",
          .doc = "The one element of `x`, as a number. It waits for the device.",
          .tags = KR_OP_READS_DATA,
          .rule = kKernel<ItemRule>,
          .generic = kKernel<Item>,
          // So a mode with no data can give a symbol within the range of an integer dtype.
          .attributes = {{"gives_element", kr_bool(true)}},
          .python = "Tensor"});
  define("read_data(Tensor x) -> Tensor",
         "A row-major copy in host memory, for the program to read. Unlike `transfer` it must give "
         "real data, so a mode that has none raises an error.",
         KR_OP_READS_DATA, kKernel<ReadDataRule>, kKernel<ReadData>);
  define("share_data(Tensor x) -> ()",
         "Computes nothing. It is called before the memory of `x` is handed to another library, so "
         "that a mode can refuse.",
         KR_OP_SHARES_DATA, kKernel<DoNothing>, kKernel<DoNothing>);
  define("note_offset(Tensor x) -> ()",
         "Computes nothing. It tells modes that the program has read the storage offset of `x`.",
         KR_OP_USES_OFFSET, kKernel<DoNothing>, kKernel<DoNothing>);
  Define(registrar,
         {.schema = R"(check_all(Tensor condition, str message="failed", Tensor? values=None, *, )"
                    R"(str error="value") -> ())",
          .doc = "Raises an error unless the bool `condition` is true everywhere. A `{}` in the "
                 "`message` stands for an element of `values` where it is false. `error` picks the "
                 "class: 'value', 'index', 'overflow', 'zero_division', 'linalg' or 'guard'.",
          .tags = KR_OP_CHECKS_DATA,
          .rule = kKernel<CheckAllRule>,
          .generic = kKernel<CheckAll>});
}

}  // namespace keyrail::ops
