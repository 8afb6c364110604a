// Files on disk. Failures are KR_ERROR_IO, with messages that end in "(errno N)".
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace keyrail::graph {

inline constexpr uint64_t kHugePage = uint64_t{2} << 20;

struct FileCloser {
  void operator()(FILE* file) const { static_cast<void>(std::fclose(file)); }
};

class InputFile {
 public:
  explicit InputFile(std::string_view path);

  const std::string& path() const { return path_; }
  int descriptor() const { return fileno(file_.get()); }
  uint64_t size() const { return size_; }  // When it was opened.
  bool HasItsSize() const;

  void Read(std::span<char> bytes);
  void Skip(uint64_t count);

 private:
  std::string path_;
  std::unique_ptr<FILE, FileCloser> file_;
  uint64_t size_ = 0;
};

// Takes the place of `path` all at once, at Commit. Without that it leaves no trace: where it can
// it has no name until then, and otherwise the next one in its folder removes what a dead process
// has left.
class AtomicFile {
 public:
  explicit AtomicFile(std::string_view path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void Write(std::string_view bytes);
  void Commit();

 private:
  template <typename Create>
  void TakeName(Create&& create);

  std::string path_;
  std::string target_;     // Where its links lead.
  std::string folder_;     // The target's, with its slash.
  std::string temporary_;  // Its name, while it has one of its own.
  std::unique_ptr<char[]> buffer_ = std::make_unique_for_overwrite<char[]>(kHugePage);
  std::unique_ptr<FILE, FileCloser> file_;
};

}  // namespace keyrail::graph
