// Checks of what keyrail/device.h asks of every device. They use no operator.
#pragma once

#include <span>
#include <string>

#include "conformance/bytes.h"

namespace keyrail::conformance {

struct Clause {
  const char* name;
  // Throws if the device is at fault. Returns why the check does not apply to it, or null.
  const char* (*check)(const KrDevice* device);
  // Every later task depends on it, so after its failure they would tell nothing.
  bool is_basic = false;
};

std::span<const Clause> MemoryClauses();
std::span<const Clause> StreamClauses();

inline constexpr char kOnlyOneDevice[] = "there is only one device of its kind";
// Another device of the same kind that can run here, or null.
const KrDevice* SiblingOf(const KrDevice* device);

// Throws unless `actual`, on any device, holds the bytes of `expected`, on the host.
void ExpectBytes(const Storage& actual, const Storage& expected, const std::string& situation);

}  // namespace keyrail::conformance
