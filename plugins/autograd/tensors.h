// What every part of the plugin does with tensors.
#pragma once

#include <vector>

#include "keyrail/sdk/call.h"

namespace keyrail::autograd {

// Set once, when the plugin loads.
inline const KrKey* autograd_key = nullptr;
inline const KrKey* views_key = nullptr;
inline const KrKey* captures_key = nullptr;

// Turns recording on or off for a scope.
class RecordingScope {
 public:
  explicit RecordingScope(bool records) : recorded_(Switch(records)) {}
  RecordingScope(const RecordingScope&) = delete;
  RecordingScope& operator=(const RecordingScope&) = delete;
  ~RecordingScope() { Switch(recorded_); }

  static bool IsOn() { return (api->keys_exclude(0, 0) & autograd_key->mask) == 0; }
  // Returns the setting as it was.
  static bool Switch(bool records) {
    const uint64_t mask = autograd_key->mask;
    return (api->keys_exclude(records ? 0 : mask, records ? mask : 0) & mask) == 0;
  }

 private:
  bool recorded_;
};

// A tensor's dtype, device and shape, which its gradient has too.
class Type {
 public:
  Type(KrDType dtype, const KrDevice* device, Sizes shape);
  explicit Type(const KrTensor* x) : Type(DTypeOf(x), x->device, ShapeOf(x)) {}

  KrDType dtype() const { return dtype_; }
  const KrDevice* device() const { return device_; }
  Sizes shape() const { return {rank_ <= kFew ? few_ : many_.data(), rank_}; }
  bool Describes(const KrTensor* x) const;

 private:
  static constexpr int kFew = 4;

  KrDType dtype_;
  int rank_;
  const KrDevice* device_;
  KrSize few_[kFew] = {};
  std::vector<KrSize> many_;
  Value symbols_;  // Keeps their owner alive.
};

// "float32[2, 3] on cpu"
std::string ToString(const Type& type);

Tensor Filled(const Type& type, double number);
Tensor Reshaped(const Tensor& x, Sizes shape);
// x itself if nothing changes.
Tensor Converted(const Tensor& x, KrDType dtype, const KrDevice* device);
// Undoes the broadcasting, promotion and move that brought an operand of this type into a call.
Tensor FitTo(const Type& type, Tensor gradient);
// A new tensor for the same elements, with no history.
Tensor Alias(KrTensor* x);
// x, or a copy of it unless it is row-major and nothing else can reach its elements.
Tensor Owned(Tensor x);
// Whether two of the elements that a layout places in a storage are the same one.
bool RepeatsElements(KrStorage* storage, const KrLayout& layout);

}  // namespace keyrail::autograd
