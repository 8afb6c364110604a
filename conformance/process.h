// Worker processes, which may crash or hang, and what outlives them.
#pragma once

#include <atomic>
#include <functional>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace keyrail::conformance {

// Zeroed, shared with workers, and never freed.
void* MapShared(size_t nbytes);

template <typename T>
std::span<T> NewShared(size_t count) {
  return {static_cast<T*>(MapShared(count * sizeof(T))), count};
}

// A string in shared memory. A longer one is cut short.
class SharedText {
 public:
  void Set(std::string_view text) { chars_[text.copy(chars_, sizeof(chars_) - 1)] = '\0'; }
  std::string get() const { return chars_; }

 private:
  char chars_[1024];
};

// Rows of strings, which workers append and their parent reads.
class Journal {
 public:
  using Row = std::vector<std::string>;

  Journal();
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  void Append(std::initializer_list<std::string_view> row) const;
  std::vector<Row> Read() const;

 private:
  int file_;
};

struct Watchdog {
  const std::atomic<uint64_t>& steps;  // Shared. The worker counts it up.
  std::function<double()> seconds;     // How long the current step may take.
  std::function<void()> meanwhile;     // Called often.
};

// Runs `work`, which has to end its process, in a child whose output goes to stderr. Returns how it
// ended, such as "crashed: Segmentation fault", or nothing if it exited with status 0.
std::string RunWorker(const std::function<void()>& work, const Watchdog& watchdog);

// Since some fixed time.
double Seconds();

}  // namespace keyrail::conformance
