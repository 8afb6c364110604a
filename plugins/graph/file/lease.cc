#include "plugins/graph/file/lease.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <memory>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/base/no_destructor.h"

namespace keyrail::graph {
namespace {

// It goes to the watcher alone, so it needs no handler. Any other thread would ignore it.
constexpr int kSignal = SIGURG;

// The file systems on which every write passes through this kernel. A lease says nothing about
// another machine, or about the program behind a FUSE mount.
constexpr uint32_t kLocalFileSystems[] = {
    0xEF53,      // ext2, ext3 and ext4
    0x58465342,  // XFS
    0x9123683E,  // Btrfs
    0x2FC12FC1,  // ZFS
    0xF2F52010,  // F2FS
    0xCA451A4E,  // bcachefs
    0x01021994,  // tmpfs
    0x794C7630,  // overlayfs
    0x73717368,  // SquashFS
    0xE0F5E1E2,  // EROFS
};

struct Leases {
  std::mutex mutex;
  std::vector<Lease*> held;
  std::atomic<pid_t> watcher = 0;
  int num_forks = 0;  // Under way.
};

Leases& TheLeases() {
  static absl::NoDestructor<Leases> leases;
  return *leases;
}

// The mutex is not kept across the fork, since other handlers wait for calls that may need it.
void BeforeFork() {
  Leases& leases = TheLeases();
  const std::lock_guard lock(leases.mutex);
  ++leases.num_forks;
  while (!leases.held.empty()) leases.held.back()->LetGo();
}

void ResumeParent() {
  const std::lock_guard lock(LeaseMutex());
  --TheLeases().num_forks;
}

void ResumeChild() {
  std::construct_at(&TheLeases().mutex);
  TheLeases().watcher = 0;
  TheLeases().num_forks = 0;
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(BeforeFork, ResumeParent, ResumeChild);

void Watch() {
  pthread_setname_np(pthread_self(), "keyrail-leases");
  Leases& leases = TheLeases();
  leases.watcher = static_cast<pid_t>(syscall(SYS_gettid));
  leases.watcher.notify_one();
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, kSignal);
  for (;;) {
    sigwaitinfo(&wanted, nullptr);
    const std::lock_guard lock(leases.mutex);
    // Signals merge, so it asks each lease. One that ends leaves the list.
    for (size_t i = leases.held.size(); i-- > 0;) {
      if (leases.held[i]->IsWanted()) leases.held[i]->LetGo();
    }
  }
}

// It inherits a mask that keeps the program's own signals away from it.
bool StartWatcher() {
  sigset_t all;
  sigset_t earlier;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &earlier);
  bool has_started = true;
  try {
    std::thread(Watch).detach();
  } catch (const std::exception&) {
    has_started = false;
  }
  pthread_sigmask(SIG_SETMASK, &earlier, nullptr);
  if (has_started) TheLeases().watcher.wait(0);
  return has_started;
}

bool IsLocal(int descriptor) {
  struct statfs system = {};
  return fstatfs(descriptor, &system) == 0 &&
         std::ranges::count(kLocalFileSystems, static_cast<uint32_t>(system.f_type)) != 0;
}

// Each keeps a descriptor, and most of those are for the program.
size_t MostLeases() {
  rlimit descriptors = {};
  return getrlimit(RLIMIT_NOFILE, &descriptors) == 0 ? descriptors.rlim_cur / 8 : 0;
}

struct stat StatusOf(int descriptor) {
  struct stat status = {};
  std::ignore = fstat(descriptor, &status);  // Zeros look like a change.
  return status;
}

}  // namespace

std::mutex& LeaseMutex() { return TheLeases().mutex; }

bool Lease::Take(int descriptor, std::function<void()> let_go) {
  Leases& leases = TheLeases();
  if (leases.num_forks > 0 || leases.held.size() >= MostLeases() || !IsLocal(descriptor))
    return false;
  if (leases.watcher == 0 && !StartWatcher()) return false;
  leases.held.reserve(leases.held.size() + 1);

  const int own = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return false;
  // The signal is directed first, since the one that comes by default would end the process.
  const f_owner_ex owner = {F_OWNER_TID, leases.watcher};
  if (fcntl(own, F_SETSIG, kSignal) != 0 || fcntl(own, F_SETOWN_EX, &owner) != 0 ||
      fcntl(own, F_SETLEASE, F_RDLCK) != 0) {
    close(own);
    return false;
  }
  const struct stat status = StatusOf(own);
  changed_ = status.st_ctim;
  size_ = status.st_size;
  let_go_ = std::move(let_go);
  descriptor_ = own;
  leases.held.push_back(this);
  return true;
}

bool Lease::End() {
  // A process that has given up its privileges may not end a lease, which then goes with the open
  // file. The kernel resets the signal when it takes a lease away.
  const bool was_held = fcntl(descriptor_, F_SETLEASE, F_UNLCK) == 0 ||
                        (errno == EACCES && fcntl(descriptor_, F_GETSIG) == kSignal);
  const timespec changed = StatusOf(descriptor_).st_ctim;
  close(descriptor_.exchange(-1));
  std::erase(TheLeases().held, this);
  return was_held || (changed.tv_sec == changed_.tv_sec && changed.tv_nsec == changed_.tv_nsec);
}

bool Lease::IsWanted() const {
  const int descriptor = descriptor_;
  if (descriptor < 0) return false;
  // Opening with O_RDONLY and O_TRUNC empties a file without breaking its lease.
  const bool is_safe =
      fcntl(descriptor, F_GETLEASE) == F_RDLCK && StatusOf(descriptor).st_size == size_;
  // If End has closed it meanwhile, the answers are about some other file.
  return !is_safe || !is_held();
}

}  // namespace keyrail::graph
