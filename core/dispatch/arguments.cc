#include "core/dispatch/arguments.h"

#include <algorithm>

#include "core/device/device.h"
#include "keyrail/sdk/format.h"

namespace keyrail::core {
namespace {

constexpr uint32_t kSliceParts = (1U << KR_NONE) | (1U << KR_INT) | (1U << KR_SYM_INT);

inline void Add(const KrTensor& tensor, ArgumentSummary& summary) {
  summary.keys |= tensor.keys | tensor.storage->keys;
  summary.storage_flags |= tensor.storage->flags;
  summary.dtypes |= tensor.layout.dtype;
  if (summary.device != tensor.device) {
    summary.several_devices |= summary.device != nullptr;
    summary.device = tensor.device;
  }
}

// Returns false if the value does not have one of `tags`, or is malformed.
bool Gather(const KrValue& value, uint32_t tags, uint32_t item_tags, ArgumentSummary& summary) {
  if (value.tag >= 32 || ((tags >> value.tag) & 1) == 0) return false;
  switch (value.tag) {
    case KR_TENSOR:
      Add(*value.as.tensor, summary);
      return true;
    case KR_DTYPE:
      summary.dtypes |= static_cast<KrDType>(value.as.i);
      return IsDType(value.as.i);
    case KR_SLICE:
      if (value.count != 3) return false;
      item_tags = kSliceParts;
      [[fallthrough]];
    case KR_LIST:
      for (const KrValue& item : ItemsOf(value)) {
        if (!Gather(item, item_tags, item_tags, summary)) return false;
      }
      return true;
    default:
      if (IsSymbolic(value)) summary.has_symbols = true;
      return true;
  }
}

}  // namespace

ArgumentSummary Summarize(const KrSchema& schema, const KrValue* args) {
  ArgumentSummary summary;
  for (int i = 0; i < schema.num_args; ++i) {
    const KrParam& param = schema.args[i];
    if (args[i].tag == KR_TENSOR && (param.tags & (1U << KR_TENSOR)) != 0) {
      Add(*args[i].as.tensor, summary);
    } else if (!IsPlainValue(args[i], param.tags, param.item_tags) &&
               !Gather(args[i], param.tags, param.item_tags, summary)) {
      Fail(KR_ERROR_TYPE, "argument '", param.name, "' must be ",
           PrintType(param.type, param.flags), ", not ", FormatValue(args[i]));
    }
  }
  return summary;
}

void FillDefaults(const KrSchema& schema, const KrValue* args, int num_args, KrValue* all) {
  if (num_args < 0 || num_args > schema.num_args) {
    Fail(KR_ERROR_TYPE, "takes at most ", schema.num_args, " arguments, not ", num_args);
  }
  for (int i = 0; i < schema.num_args; ++i) {
    const KrParam& param = schema.args[i];
    if (i >= num_args && (param.flags & KR_PARAM_DEFAULT) == 0) {
      Fail(KR_ERROR_TYPE, "argument '", param.name, "' is missing");
    }
    all[i] = i < num_args ? args[i] : param.default_value;
  }
}

void CheckResultTypesInDepth(const KrSchema& schema, const KrValue* results) {
  for (int i = 0; i < schema.num_results; ++i) {
    const KrParam& param = schema.results[i];
    ArgumentSummary unused;
    if (!Gather(results[i], param.tags, param.item_tags, unused)) {
      Fail(KR_ERROR_TYPE, "a kernel gave ", FormatValue(results[i]), " for result ", i,
           ", which must be ", PrintType(param.type, param.flags));
    }
  }
}

bool IsHostScalar(const KrSchema& schema, int index, const KrTensor* tensor) {
  return (schema.tags & KR_OP_HOST_SCALARS) != 0 && schema.args[index].type == KR_TYPE_OPERAND &&
         RankOf(tensor) == 0 && IsHost(tensor->device);
}

const KrDevice* ChooseDevice(const Schema& schema, const KrValue* args) {
  const KrDevice* common = nullptr;
  const KrDevice* of_scalars = nullptr;
  for (int i = 0; i < schema.num_args; ++i) {
    ForEachTensor(args[i], [&](const KrTensor* tensor) {
      if (IsHostScalar(schema, i, tensor)) {
        of_scalars = tensor->device;
      } else if (common == nullptr) {
        common = tensor->device;
      } else if (common != tensor->device && (schema.tags & KR_OP_CROSS_DEVICE) == 0) {
        Fail(KR_ERROR_VALUE, "the tensors are on different devices, ", common->label, " and ",
             tensor->device->label, "; move one with .to()");
      }
    });
  }
  if (schema.device_arg >= 0 && args[schema.device_arg].tag == KR_DEVICE) {
    return args[schema.device_arg].as.device;
  }
  // A literal's data is always on the host, which says nothing about where it should go.
  if ((schema.tags & KR_OP_FACTORY) != 0 && (schema.tags & KR_OP_LITERAL) != 0) common = nullptr;
  if (common == nullptr) common = of_scalars != nullptr ? of_scalars : DefaultDevice();
  if (common == nullptr) Fail(KR_ERROR_DEVICE, "no device is loaded");
  return common;
}

}  // namespace keyrail::core
