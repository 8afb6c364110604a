#include "plugins/codegen/runtime/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/strings/str_cat.h"

namespace keyrail::codegen {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".kernel";
constexpr size_t kHashDigits = 16;
// The folder is listed whenever this share of the bound has been written, and left with that room.
constexpr uint64_t kSlackShare = 8;

// FNV-1a, which is the same in every process.
std::string HashText(std::string_view text) {
  uint64_t hash = 0xCBF29CE484222325U;
  for (const unsigned char byte : text) hash = (hash ^ byte) * 0x100000001B3U;
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

// A file is its key, a checksum and the image, so a collision or any damage is seen.
std::string Heading(std::string_view key, std::string_view image) {
  return absl::StrCat(key, "\n", HashText(image), "\n");
}

// The folder may be one that holds other files too. A store that was killed leaves a longer name.
bool IsCacheFile(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef") == kHashDigits &&
         name.substr(kHashDigits).starts_with(kExtension);
}

}  // namespace

fs::path DiskCache::FileOf(std::string_view key) const {
  return folder_ / absl::StrCat(HashText(key), kExtension);
}

std::optional<std::string> DiskCache::Find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const fs::path file = FileOf(key);
  std::ostringstream read;
  read << std::ifstream(file, std::ios::binary).rdbuf();
  const std::string content = std::move(read).str();
  std::string image = content.substr(std::min(Heading(key, "").size(), content.size()));
  if (!content.starts_with(Heading(key, image))) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(file, fs::file_time_type::clock::now(), read_only);
  return image;
}

void DiskCache::Store(std::string_view key, std::string_view image) {
  const std::string content = absl::StrCat(Heading(key, image), image);
  if (folder_.empty() || content.size() > most_bytes_) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  std::string temporary = FileOf(key).string() + ".XXXXXX";
  const int file = mkstemp(temporary.data());
  if (file < 0) return;
  const bool whole = write(file, content.data(), content.size()) == std::ssize(content);
  if (close(file) == 0 && whole) fs::rename(temporary, FileOf(key), error);
  fs::remove(temporary, error);
  untrimmed_bytes_ += content.size();
  if (untrimmed_bytes_ > most_bytes_ / kSlackShare) {
    untrimmed_bytes_ = 0;
    Trim();
  }
}

// Keeps the files that were used last.
void DiskCache::Trim() const {
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); entry != fs::end(entry);
       entry.increment(error)) {
    if (!IsCacheFile(entry->path().filename().native())) continue;
    files.emplace_back(entry->last_write_time(error), entry->path());
  }
  std::ranges::sort(files, std::greater());
  uint64_t total = 0;
  for (const auto& [time, file] : files) {
    const uint64_t size = fs::file_size(file, error);
    total += error ? 0 : size;
    if (total > most_bytes_ - most_bytes_ / kSlackShare) fs::remove(file, error);
  }
}

}  // namespace keyrail::codegen
