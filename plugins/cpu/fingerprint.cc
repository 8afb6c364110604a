// Tells whether memory that another library owns has changed, without keeping a copy of it.
//
// Each block is hashed by NH with 64-bit words, the function behind VMAC. The blocks' hashes are
// then hashed in the same way, with another key, until one is left. The keys are random, so for any
// two contents of one length, the chance of a collision is at most 2^-64 for each of those levels.
#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "plugins/cpu/kernels.h"

namespace keyrail::cpu {
namespace {

using Hash = __uint128_t;

constexpr size_t kBlockBytes = 4096;
constexpr size_t kLevels = 8;  // Each is 256 times shorter, and a storage has less than 2^62 bytes.

using Key = std::array<uint64_t, kBlockBytes / sizeof(uint64_t)>;

const Key& KeyOf(size_t level) {
  static const auto keys = [] {
    std::random_device source;
    std::seed_seq seed = {source(), source(), source(), source(), source(), source()};
    std::mt19937_64 random(seed);
    std::array<Key, kLevels> drawn;
    for (Key& key : drawn) std::ranges::generate(key, std::ref(random));
    return drawn;
  }();
  return keys.at(level);
}

// The last pair of words is filled up with zeros.
Hash HashBlock(std::span<const std::byte> block, const Key& key) {
  constexpr size_t kPairBytes = 2 * sizeof(uint64_t);
  const auto term = [&](size_t pair, size_t nbytes) {
    uint64_t words[2] = {};
    std::memcpy(words, &block[pair * kPairBytes], nbytes);
    return Hash{words[0] + key[2 * pair]} * (words[1] + key[2 * pair + 1]);
  };
  const size_t pairs = block.size() / kPairBytes;
  const size_t rest = block.size() % kPairBytes;
  Hash sum = rest > 0 ? term(pairs, rest) : 0;
#pragma GCC unroll 4
  for (size_t pair = 0; pair < pairs; ++pair) sum += term(pair, kPairBytes);
  return sum;
}

Hash HashAll(std::span<const std::byte> bytes, size_t level) {
  const Key& key = KeyOf(level);
  if (bytes.size() <= kBlockBytes) return HashBlock(bytes, key);
  std::vector<Hash> hashes((bytes.size() + kBlockBytes - 1) / kBlockBytes);
  ParallelFor(std::ssize(hashes), kBlockBytes / sizeof(float), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto rest = bytes.subspan(i * kBlockBytes);
      hashes[i] = HashBlock(rest.first(std::min(rest.size(), kBlockBytes)), key);
    }
  });
  return HashAll(std::as_bytes(std::span(hashes)), level + 1);
}

void Fingerprint(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  constexpr size_t kLongBytes = size_t{256} << 10;
  const KrTensor* x = args[0].as.tensor;
  if (!IsHost(x->device) || !HasData(x)) {
    Fail(KR_ERROR_VALUE, "expected a tensor with data on the CPU");
  }
  const std::span bytes(static_cast<const std::byte*>(x->storage->data),
                        static_cast<size_t>(x->storage->nbytes));
  if (bytes.size() >= kLongBytes) api->yield();
  const Hash hash = HashAll(bytes, 0);
  results[0] = kr_int(static_cast<int64_t>(hash >> 64));
  results[1] = kr_int(static_cast<int64_t>(hash));
}

}  // namespace

void RegisterFingerprint(const Registrar& registrar) {
  registrar.Service("cpu::fingerprint(Tensor x) -> (int, int)", kKernel<Fingerprint>,
                    "A hash of every byte of x's storage. Compare it only within one process, and "
                    "with that of a storage of the same size.");
}

}  // namespace keyrail::cpu
