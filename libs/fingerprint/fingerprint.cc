#include "libs/fingerprint/fingerprint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <span>
#include <vector>

namespace keyrail {
namespace {

constexpr size_t kLevels = 8;  // Each is 256 times shorter, and a storage has less than 2^62 bytes.

using Key = std::array<uint64_t, kFingerprintBlockBytes / sizeof(uint64_t)>;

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
Fingerprint HashBlock(std::span<const std::byte> block, const Key& key) {
  constexpr size_t kPairBytes = 2 * sizeof(uint64_t);
  const auto term = [&](size_t pair, size_t nbytes) {
    uint64_t words[2] = {};
    std::memcpy(words, &block[pair * kPairBytes], nbytes);
    return Fingerprint{words[0] + key[2 * pair]} * (words[1] + key[2 * pair + 1]);
  };
  const size_t pairs = block.size() / kPairBytes;
  const size_t rest = block.size() % kPairBytes;
  Fingerprint sum = rest > 0 ? term(pairs, rest) : 0;
#pragma GCC unroll 4
  for (size_t pair = 0; pair < pairs; ++pair) sum += term(pair, kPairBytes);
  return sum;
}

Fingerprint HashAll(std::span<const std::byte> bytes, size_t level, ShareBlocks share) {
  const Key& key = KeyOf(level);
  if (bytes.size() <= kFingerprintBlockBytes) return HashBlock(bytes, key);
  std::vector<Fingerprint> hashes((bytes.size() - 1) / kFingerprintBlockBytes + 1);
  const auto work = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto rest = bytes.subspan(i * kFingerprintBlockBytes);
      hashes[i] = HashBlock(rest.first(std::min(rest.size(), kFingerprintBlockBytes)), key);
    }
  };
  share != nullptr ? share(std::ssize(hashes), std::cref(work)) : work(0, std::ssize(hashes));
  return HashAll(std::as_bytes(std::span(hashes)), level + 1, share);
}

}  // namespace

Fingerprint FingerprintOf(const void* data, size_t nbytes, ShareBlocks share) {
  return HashAll({static_cast<const std::byte*>(data), nbytes}, 0, share);
}

}  // namespace keyrail
