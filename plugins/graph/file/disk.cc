#include "plugins/graph/file/disk.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <system_error>
#include <tuple>
#include <utility>

#include "keyrail/sdk/error.h"

namespace keyrail::graph {
namespace {

[[noreturn]] void FailWith(int code, const char* action, const std::string& path) {
  Fail(KR_ERROR_IO, "cannot ", action, " '", path, "': ", std::generic_category().message(code),
       " (errno ", code, ")");
}

std::string CheckedPath(std::string_view path) {
  if (path.find('\0') != path.npos) Fail(KR_ERROR_VALUE, "a path cannot contain a null byte");
  return std::string(path);
}

// A pipe or a device has no size to check against, and renaming a file over one would destroy it.
void RequireRegular(const struct stat& status, const char* action, const std::string& path) {
  if (S_ISDIR(status.st_mode)) FailWith(EISDIR, action, path);
  if (!S_ISREG(status.st_mode)) Fail(KR_ERROR_VALUE, "'", path, "' is not a regular file");
}

// Null, with errno set, on failure.
FILE* Open(const std::string& path, int flags, mode_t permissions = 0) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, permissions);
  if (descriptor < 0) return nullptr;
  FILE* file = fdopen(descriptor, (flags & O_WRONLY) != 0 ? "wb" : "rb");
  if (file == nullptr) close(descriptor);
  return file;
}

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

// The file that a link names need not exist yet.
std::string FollowLinks(const std::string& path) {
  constexpr int kMaxLinks = 40;
  std::string target = path;
  for (int i = 0; i < kMaxLinks; ++i) {
    char link[PATH_MAX];
    const ssize_t length = readlink(target.c_str(), link, sizeof(link));
    if (length <= 0) return target;
    target = (link[0] == '/' ? "" : FolderOf(target)) + std::string(link, length);
  }
  FailWith(ELOOP, "write", path);
}

std::string TemporaryName(const std::string& folder, int number) {
  return Concat(folder, ".keyrail-", number, ".tmp");
}

bool IsNamed(FILE* file, const std::string& path) {
  struct stat opened = {};
  struct stat named = {};
  return fstat(fileno(file), &opened) == 0 && lstat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

// A writer holds a lock on its file, which the system takes back when the process ends. It uses
// the lowest number that is free, so there is no need to list the folder.
void RemoveAbandoned(const std::string& folder) {
  constexpr int kLongestGap = 8;
  for (int number = 0, gap = 0; gap < kLongestGap; ++number) {
    const std::string name = TemporaryName(folder, number);
    const std::unique_ptr<FILE, FileCloser> file(Open(name, O_WRONLY | O_NONBLOCK | O_NOFOLLOW));
    gap = file ? 0 : gap + 1;
    if (file && flock(fileno(file.get()), LOCK_EX | LOCK_NB) == 0 && IsNamed(file.get(), name)) {
      unlink(name.c_str());
    }
  }
}

// The one way to give an unnamed file a name that needs no privilege.
std::string LinkTo(FILE* file) { return Concat("/proc/self/fd/", fileno(file)); }

}  // namespace

// `create(name)` gives false, with errno set, if it fails.
template <typename Create>
void AtomicFile::TakeName(Create&& create) {
  for (int number = 0; temporary_.empty(); ++number) {
    std::string name = TemporaryName(folder_, number);
    if (create(name)) {
      temporary_ = std::move(name);
    } else if (errno != EEXIST) {
      FailWith(errno, "write", path_);
    }
  }
}

InputFile::InputFile(std::string_view path)
    : path_(CheckedPath(path)), file_(Open(path_, O_RDONLY | O_NONBLOCK)) {
  struct stat status = {};
  if (!file_ || fstat(fileno(file_.get()), &status) != 0) FailWith(errno, "read", path_);
  RequireRegular(status, "read", path_);
  size_ = status.st_size;
}

void InputFile::Read(std::span<char> bytes) {
  if (bytes.empty() || std::fread(bytes.data(), bytes.size(), 1, file_.get()) == 1) return;
  if (std::ferror(file_.get()) != 0) FailWith(errno, "read", path_);
  Fail(KR_ERROR_VALUE, "the graph file was truncated while it was being read");
}

void InputFile::Skip(uint64_t count) {
  if (fseeko(file_.get(), static_cast<off_t>(count), SEEK_CUR) != 0) FailWith(errno, "read", path_);
}

bool InputFile::HasItsSize() const {
  struct stat status = {};
  return fstat(descriptor(), &status) == 0 && std::cmp_equal(status.st_size, size_);
}

AtomicFile::AtomicFile(std::string_view path)
    : path_(CheckedPath(path)), target_(FollowLinks(path_)), folder_(FolderOf(target_)) {
  struct stat old = {};
  const bool replaces = stat(target_.c_str(), &old) == 0;
  if (replaces) {
    RequireRegular(old, "write", path_);
    if (access(target_.c_str(), W_OK) != 0) FailWith(errno, "write", path_);
  }
  const mode_t permissions = replaces ? old.st_mode & 0777 : 0666;
  RemoveAbandoned(folder_);
  file_.reset(Open(folder_ + ".", O_WRONLY | O_TMPFILE, permissions));
  if (file_ && access(LinkTo(file_.get()).c_str(), F_OK) == 0) {
    flock(fileno(file_.get()), LOCK_EX);
  } else {
    TakeName([&](const std::string& name) {
      file_.reset();
      file_.reset(Open(name, O_WRONLY | O_CREAT | O_EXCL, permissions));
      if (!file_) return false;
      flock(fileno(file_.get()), LOCK_EX);
      // Until the lock, another writer could take it for abandoned.
      const bool is_there = IsNamed(file_.get(), name);
      errno = EEXIST;
      return is_there;
    });
  }
  // The umask may have taken some away. Not every file system has permissions.
  if (replaces) fchmod(fileno(file_.get()), permissions);
  // What is written in whole huge pages is cached in them, and is then much cheaper to map.
  std::ignore = std::setvbuf(file_.get(), buffer_.get(), _IOFBF, kHugePage);
}

AtomicFile::~AtomicFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void AtomicFile::Write(std::string_view bytes) {
  if (bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1) return;
  FailWith(errno, "write", path_);
}

void AtomicFile::Commit() {
  if (std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0) {
    FailWith(errno, "write", path_);
  }
  const std::string link = LinkTo(file_.get());
  TakeName([&](const std::string& name) {
    return linkat(AT_FDCWD, link.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  });
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) FailWith(errno, "write", path_);
  temporary_.clear();
  file_.reset();
  // So that the new name survives a power cut too. Either way the path holds a whole file.
  const std::unique_ptr<FILE, FileCloser> folder(Open(folder_ + ".", O_RDONLY));
  if (folder) fsync(fileno(folder.get()));
}

}  // namespace keyrail::graph
