// Tells whether memory that another library can write has changed, without keeping a copy of it.
//
// Each block is hashed by NH with 64-bit words, the function behind VMAC. The blocks' hashes are
// then hashed in the same way, with another key, until one is left. The keys are random, so for any
// two contents of one length, the chance of a collision is at most 2^-64 for each of those levels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace keyrail {

// Compare all 128 bits, and only with what the same library made of as many bytes in this process.
using Fingerprint = __uint128_t;

inline constexpr size_t kFingerprintBlockBytes = 4096;

// Calls `work(begin, end)` on ranges that cover `count` blocks, perhaps on several threads.
using ShareBlocks = void (*)(int64_t count, const std::function<void(int64_t, int64_t)>& work);

Fingerprint FingerprintOf(const void* data, size_t nbytes, ShareBlocks share = nullptr);

}  // namespace keyrail
