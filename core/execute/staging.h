// Copies that the host makes on a kernel's behalf.
#pragma once

#include <algorithm>
#include <span>

#include "core/dispatch/registry.h"
#include "core/execute/rules.h"
#include "keyrail/sdk/call.h"

namespace keyrail::core {

// Through the operator tagged KR_OP_HOST_COPY: it broadcasts and converts.
void CopyInto(KrTensor* to, const KrValue& from);
Tensor RowMajorCopy(const KrValue& from, const KrDevice* device, KrDType dtype, Sizes shape);
Tensor RowMajorCopy(KrTensor* from);

// Of tensors of one shape, leaving out the axes along which there is no step.
bool SameStrides(const KrTensor* a, const KrTensor* b);

// Runs a kernel that makes its own results, and fits them to the rule's, which `results` holds.
void RunAndConform(const Kernel& kernel, const DispatchTable& table, HostCall& call,
                   const KrValue* args, KrValue* results);

// Borrowed values, some of which may be replaced by owned ones. Free until the first replacement.
class StagedArguments {
 public:
  explicit StagedArguments(std::span<const KrValue> values) : values_(values) {}

  const KrValue* data() const { return values_.data(); }

  void Replace(int index, Value value) {
    if (owned_.size() == 0) {
      for (const KrValue& original : values_) owned_.Append(Value::Copy(original));
      values_ = owned_.span();
    }
    owned_.Set(index, std::move(value));
  }

  // `replace(KrTensor*)` gives a Tensor, or null to keep that one.
  template <typename Replacer>
  void ReplaceTensors(int index, Replacer replace) {
    const KrValue& value = values_[index];
    if (value.tag == KR_TENSOR) {
      if (Tensor replacement = replace(value.as.tensor)) Replace(index, std::move(replacement));
    } else if (value.tag == KR_LIST) {
      ReplaceInList(index, replace);
    }
  }

 private:
  template <typename Replacer>
  [[gnu::noinline]] void ReplaceInList(int index, Replacer replace) {
    bool any = false;
    ForEachTensor(values_[index], [&](KrTensor*) { any = true; });
    if (!any) return;
    Replace(index, MapTensors(values_[index], [&](KrTensor* tensor) -> Value {
              Tensor replacement = replace(tensor);
              return replacement ? std::move(replacement) : Tensor::Share(tensor);
            }));
  }

  std::span<const KrValue> values_;
  Arguments owned_;
};

}  // namespace keyrail::core
