// The service through which Python tells whether memory that another library owns has changed.
#include "libs/fingerprint/fingerprint.h"

#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {
namespace {

void ShareAmongThreads(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  ParallelFor(count, kFingerprintBlockBytes / sizeof(float), work);
}

void FingerprintStorage(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  constexpr size_t kLongBytes = size_t{256} << 10;
  const KrTensor* x = args[0].as.tensor;
  if (!IsHost(x->device) || !HasData(x)) {
    Fail(KR_ERROR_VALUE, "expected a tensor with data on the CPU");
  }
  const auto nbytes = static_cast<size_t>(x->storage->nbytes);
  if (nbytes >= kLongBytes) api->yield();
  const Fingerprint hash = FingerprintOf(x->storage->data, nbytes, ShareAmongThreads);
  results[0] = kr_int(static_cast<int64_t>(hash >> 64));
  results[1] = kr_int(static_cast<int64_t>(hash));
}

}  // namespace

void RegisterFingerprint(const Registrar& registrar) {
  registrar.Service("cpu::fingerprint(Tensor x) -> (int, int)", kKernel<FingerprintStorage>,
                    "A hash of every byte of x's storage. Compare it only within one process, and "
                    "with that of a storage of the same size.");
}

}  // namespace keyrail::cpu
