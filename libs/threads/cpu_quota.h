// A container or a service may see every CPU, and yet be rationed to a few.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace keyrail::threads {

// The tightest quota, in CPUs and rounded up, on this process's control group and those above it,
// under cgroup v1 or v2. `root` stands in for the root of the file system.
std::optional<int64_t> CpuQuota(const std::string& root = "");

}  // namespace keyrail::threads
