#include "core/tensor/claim.h"

#include "keyrail/sdk/call.h"

namespace keyrail::core {
namespace {

constinit const Op kClaim("host::claim");

// Only the caller can reach it, as with a result that has yet to be returned.
bool IsPrivate(const KrValue& target) {
  const KrTensor* tensor = TensorOf(target);
  return tensor != nullptr && kr_use_count(&tensor->object) == 1 && tensor->binding == nullptr;
}

}  // namespace

Claim::Claim(const KrValue& target) {
  if (yielded_calls.load() != 0 && !IsPrivate(target) && kClaim.get()->schema != nullptr) {
    held_ = kClaim.Invoke(target);
  }
  yield_ = std::exchange(thread_.yield, nullptr);
}

}  // namespace keyrail::core
