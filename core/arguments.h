// The one pass over a call's arguments: it checks their types and gathers what dispatch needs.
#pragma once

#include "core/schema.h"

namespace keyrail::core {

struct ArgumentSummary {
  uint64_t keys = 0;
  const KrDevice* device = nullptr;  // Of the last tensor.
  uint32_t storage_flags = 0;
  bool several_devices = false;
  bool has_symbols = false;

  void Add(const KrTensor& tensor) {
    keys |= tensor.keys;
    storage_flags |= tensor.storage->flags;
    if (device != tensor.device) {
      several_devices |= device != nullptr;
      device = tensor.device;
    }
  }
};

// For anything but a tensor or a plain number that the parameter accepts.
ArgumentSummary SummarizeOther(const KrParam& param, const KrValue& arg, ArgumentSummary summary);

[[gnu::always_inline]] inline ArgumentSummary Summarize(const KrSchema& schema,
                                                        const KrValue* args) {
  ArgumentSummary summary;
  const KrParam* param = schema.args;
  for (const KrValue *arg = args, *end = args + schema.num_args; arg != end; ++arg, ++param) {
    if (arg->tag == KR_TENSOR && (param->tags & (1U << KR_TENSOR)) != 0) {
      summary.Add(*arg->as.tensor);
    } else if (arg->tag > KR_FLOAT || ((param->tags >> arg->tag) & 1) == 0) {
      summary = SummarizeOther(*param, *arg, summary);
    }
  }
  return summary;
}

// Copies the arguments that were given, and adds the defaults of the others.
void FillDefaults(const KrSchema& schema, const KrValue* args, int num_args, KrValue* all);

// Fails unless a kernel that made its own results kept to the schema's types.
void CheckResultTypes(const KrSchema& schema, const KrValue* results);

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
