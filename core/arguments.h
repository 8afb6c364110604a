// The one pass over a call's arguments: it checks their types and gathers what dispatch needs.
#pragma once

#include "core/schema.h"

namespace keyrail::core {

// A private bit beside the storages' flags.
inline constexpr uint32_t kHasSymbols = 1U << 30;

struct ArgumentSummary {
  uint64_t keys = 0;
  // The union and the intersection of the bits of the tensors' device pointers. They are equal only
  // if there is exactly one device.
  uintptr_t any_device = 0;
  uintptr_t every_device = UINTPTR_MAX;
  uint64_t elements = 0;
  uint32_t flags = 0;

  void Add(const KrTensor& tensor) {
    keys |= tensor.keys;
    any_device |= reinterpret_cast<uintptr_t>(tensor.device);
    every_device &= reinterpret_cast<uintptr_t>(tensor.device);
    elements += tensor.numel;
    flags |= tensor.storage->flags;
  }

  // Null if there are none or several.
  const KrDevice* OnlyDevice() const {
    return any_device == every_device ? reinterpret_cast<const KrDevice*>(any_device) : nullptr;
  }
};

// Whether `tags` accepts the value, and it holds no tensor and no symbol: a number, or a list of
// numbers and slices.
inline bool IsPlainValue(const KrValue& value, uint32_t tags, uint32_t item_tags) {
  const auto is_number = [](const KrValue& v, uint32_t accepted) {
    return v.tag <= KR_FLOAT && ((accepted >> v.tag) & 1) != 0;
  };
  if (value.tag != KR_LIST) return is_number(value, tags);
  for (const KrValue& item : std::span(value.as.items, value.count)) {
    if (is_number(item, item_tags)) continue;
    if (item.tag != KR_SLICE || item.count != 3 || (item_tags & (1U << KR_SLICE)) == 0)
      return false;
    static_assert(KR_NONE == 0);
    const KrValue* parts = item.as.items;
    if (((parts[0].tag | parts[1].tag | parts[2].tag) & ~KrTag{KR_INT}) != 0) return false;
  }
  return (tags & (1U << KR_LIST)) != 0;
}
ArgumentSummary SummarizeInDepth(const KrSchema& schema, const KrValue* args);

[[gnu::always_inline]] inline ArgumentSummary Summarize(const KrSchema& schema,
                                                        const KrValue* args) {
  ArgumentSummary summary;
  const KrParam* param = schema.args;
  for (const KrValue *arg = args, *end = args + schema.num_args; arg != end; ++arg, ++param) {
    if (arg->tag == KR_TENSOR && (param->tags & (1U << KR_TENSOR)) != 0) [[likely]] {
      summary.Add(*arg->as.tensor);
    } else if (!IsPlainValue(*arg, param->tags, param->item_tags)) [[unlikely]] {
      return SummarizeInDepth(schema, args);
    }
  }
  return summary;
}

// Copies the arguments that were given, and adds the defaults of the others.
void FillDefaults(const KrSchema& schema, const KrValue* args, int num_args, KrValue* all);

void CheckResultTypesInDepth(const KrSchema& schema, const KrValue* results);

// Fails unless a kernel that made its own results kept to the schema's types.
inline void CheckResultTypes(const Schema& schema, const KrValue* results) {
  if (!schema.returns_one_tensor || results[0].tag != KR_TENSOR)
    CheckResultTypesInDepth(schema, results);
}

const KrDevice* ChooseDevice(const Schema& schema, const KrValue* args);

// Where the call runs, and its results go.
inline const KrDevice* DeviceOfCall(const Schema& schema, const KrValue* args,
                                    const ArgumentSummary& summary) {
  const KrDevice* only = summary.OnlyDevice();
  return only != nullptr && schema.device_arg < 0 ? only : ChooseDevice(schema, args);
}

// A 0-d CPU operand that may join another device's tensors.
bool IsHostScalar(const KrSchema& schema, int index, const KrTensor* tensor);

}  // namespace keyrail::core
