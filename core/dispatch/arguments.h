// Checking a call's arguments and results against its schema, and choosing its device.
#pragma once

#include "core/dispatch/schema.h"

namespace keyrail::core {

struct ArgumentSummary {
  uint64_t keys = 0;
  const KrDevice* device = nullptr;  // Of the last tensor.
  uint32_t storage_flags = 0;
  KrDType dtypes = 0;  // The bitwise or of all, for `IsLater`.
  bool several_devices = false;
  bool has_symbols = false;
};

// Fails unless every argument has its parameter's type.
ArgumentSummary Summarize(const KrSchema& schema, const KrValue* args);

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
  const bool plain = summary.device != nullptr && !summary.several_devices && schema.device_arg < 0;
  return plain ? summary.device : ChooseDevice(schema, args);
}

// A 0-d CPU operand that may join another device's tensors.
bool IsHostScalar(const KrSchema& schema, int index, const KrTensor* tensor);

}  // namespace keyrail::core
