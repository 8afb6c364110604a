// Compiled kernels that outlive the process. A cache may forget, so no failure here is an error.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace keyrail::codegen {

// Threads and processes may share a folder.
class DiskCache {
 public:
  // With an empty path it keeps nothing.
  DiskCache(std::filesystem::path folder, uint64_t most_bytes)
      : folder_(std::move(folder)), most_bytes_(most_bytes), untrimmed_bytes_(most_bytes) {}

  // Nothing if the file is missing or damaged.
  std::optional<std::string> Find(std::string_view key) const;
  void Store(std::string_view key, std::string_view image);

 private:
  std::filesystem::path FileOf(std::string_view key) const;
  void Trim() const;

  std::filesystem::path folder_;
  uint64_t most_bytes_;
  std::atomic<uint64_t> untrimmed_bytes_;  // So many at first that the first store trims.
};

}  // namespace keyrail::codegen
