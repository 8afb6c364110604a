#include "conformance/process.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <system_error>

#include "keyrail/sdk/format.h"

namespace keyrail::conformance {
namespace {

void Require(bool succeeded, const char* call) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), call);
}

std::string Describe(int status) {
  if (WIFSIGNALED(status)) return Concat("crashed: ", strsignal(WTERMSIG(status)));
  return WEXITSTATUS(status) == 0 ? "" : Concat("exited with status ", WEXITSTATUS(status));
}

// An exception that reaches here aborts the child, and does not unwind into the parent's code.
[[noreturn]] void BecomeWorker(const std::function<void()>& work, pid_t parent) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() == parent) {
    dup2(STDERR_FILENO, STDOUT_FILENO);
    work();
  }
  _exit(EXIT_FAILURE);
}

}  // namespace

void* MapShared(size_t nbytes) {
  void* memory = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  Require(memory != MAP_FAILED, "mmap");
  return memory;
}

Journal::Journal() : file_(memfd_create("journal", MFD_CLOEXEC)) {
  Require(file_ >= 0, "memfd_create");
}

Journal::~Journal() { close(file_); }

// Each field is a tab, its text and a NUL. Each row ends with a line feed.
void Journal::Append(std::initializer_list<std::string_view> row) const {
  std::string bytes;
  for (const std::string_view field : row) {
    bytes.append("\t").append(field.substr(0, field.find('\0'))).push_back('\0');
  }
  bytes += '\n';
  Require(write(file_, bytes.data(), bytes.size()) == std::ssize(bytes), "write");
}

std::vector<Journal::Row> Journal::Read() const {
  std::string bytes(lseek(file_, 0, SEEK_END), '\0');
  Require(pread(file_, bytes.data(), bytes.size(), 0) == std::ssize(bytes), "pread");
  std::vector<Row> rows;
  Row row;
  for (size_t at = 0; at < bytes.size(); ++at) {
    if (bytes[at] == '\n') {
      rows.push_back(std::exchange(row, {}));
    } else {
      at += row.emplace_back(bytes.c_str() + at + 1).size() + 1;
    }
  }
  return rows;
}

std::string RunWorker(const std::function<void()>& work, const Watchdog& watchdog) {
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, the child's status is lost.
  std::fflush(nullptr);
  const pid_t parent = getpid();
  const pid_t child = fork();
  Require(child >= 0, "fork");
  if (child == 0) BecomeWorker(work, parent);

  // Counting naps, and not reading a clock, lets the whole job be suspended for a while.
  constexpr int kNapMicroseconds = 10'000;
  uint64_t steps = watchdog.steps;
  int status = 0;
  for (int64_t naps = 0; waitpid(child, &status, WNOHANG) == 0; ++naps) {
    if (steps != watchdog.steps) {
      steps = watchdog.steps;
      naps = 0;
    } else if (static_cast<double>(naps * kNapMicroseconds) > watchdog.seconds() * 1e6) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      return Concat("hung: no answer in ", FormatFloat(watchdog.seconds()), " s");
    }
    watchdog.meanwhile();
    usleep(kNapMicroseconds);
  }
  return Describe(status);
}

double Seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace keyrail::conformance
