#include "python_bridge/call/layout_watch.h"

#include <bit>

namespace keyrail::python {
namespace {

// It covers the addresses that C++ may have kept, as well as the numbers.
void AddLayout(uint64_t& print, const KrTensor& tensor) {
  const auto add = [&](uint64_t word) { print = std::rotl(print ^ word, 29) * 0x9E3779B97F4A7C15; };
  const KrLayout& layout = tensor.layout;
  add(reinterpret_cast<uintptr_t>(tensor.storage));
  add(reinterpret_cast<uintptr_t>(tensor.storage->data));
  add(reinterpret_cast<uintptr_t>(layout.strides));
  add(layout.offset);
  for (int i = 0; i < layout.ndim; ++i) {
    add(layout.shape[i]);
    add(layout.strides[i]);
  }
}

// Such a class describes its tensor afresh after every call.
bool HasOwnLayout(const KrTensor& tensor) {
  const auto* object = static_cast<const TensorObject*>(tensor.binding);
  return tensor.keys != 0 && object != nullptr && (object->traits & kOwnLayout) != 0;
}

[[noreturn]] void FailChanged() {
  Fail(KR_ERROR_RUNTIME,
       "an in-place view, such as set_ or resize_, changed an argument in the middle of the call");
}

}  // namespace

LayoutWatch::Fingerprints LayoutWatch::TakeFingerprints() const {
  Fingerprints prints;
  if (args_.empty() || HasTag(op_, KR_OP_SERVICE | KR_OP_IN_PLACE_VIEW)) return prints;
  const KrParam* param = op_->schema->args;
  for (const KrValue& arg : args_) {
    uint64_t& print = IsWritten(*param++) ? prints.written : prints.unwritten;
    ForEachTensor(arg, [&](const KrTensor* tensor) {
      if (!HasOwnLayout(*tensor)) AddLayout(print, *tensor);
    });
  }
  return prints;
}

void LayoutWatch::CheckAll() const {
  if (TakeFingerprints() != before_) FailChanged();
}

void LayoutWatch::CheckUnwritten() const {
  if (TakeFingerprints().unwritten != before_.unwritten) FailChanged();
}

}  // namespace keyrail::python
