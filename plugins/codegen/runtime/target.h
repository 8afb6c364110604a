// One device as the generator sees it: its dialect, and the kernels that were compiled for it.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "absl/functional/function_ref.h"
#include "libs/hash_table/hash_table.h"
#include "plugins/codegen/runtime/backend.h"
#include "plugins/codegen/runtime/disk_cache.h"

namespace keyrail::codegen {

// A KrDialect with its defaults filled in.
struct Dialect {
  std::string identity;
  std::string preamble;
  bool has_float64 = true;
  int threads = 1;  // A power of two, up to 256.
  int warp = 1;
  int vector_bytes = 0;
  int units = 1;

  // Whether a thread should take a long run of elements, as on a CPU.
  bool is_serial() const { return threads == 1; }
  // Whether a kernel can compute with the dtype.
  bool Has(KrDType dtype) const {
    return has_float64 || (dtype != KR_DTYPE_FLOAT64 && dtype != KR_DTYPE_COMPLEX128);
  }
};

// Immortal, and safe for threads.
class Target {
 public:
  using Kernel = std::shared_ptr<void>;

  // The device's driver has to have started.
  static Target& Of(const KrDevice* device);
  explicit Target(const KrDevice* device);

  const KrDevice* device() const { return device_; }
  const Backend& backend() const { return backend_; }
  const Dialect& dialect() const { return dialect_; }
  // The least work for which a call's dtypes and kind of layout get a kernel of their own.
  int64_t specializing_work() const { return specializing_work_; }

  // Compiles `write_source()` if no kernel of that key is in memory or on disk. With an empty
  // source there is no kernel, and the `use_count` of what it gives is 0.
  Kernel Find(std::string_view key, absl::FunctionRef<std::string()> write_source);

  struct Counts {
    std::atomic<int64_t> compiled = 0;
    std::atomic<int64_t> read_from_disk = 0;
    std::atomic<int64_t> launches = 0;
  };
  Counts& counts() { return counts_; }

 private:
  struct Entry {
    Kernel kernel;
    uint64_t last_use;
  };

  Kernel Build(const std::string& source);
  Kernel Load(std::string_view image) const;

  const KrDevice* device_;
  const Backend& backend_;
  Dialect dialect_;
  int64_t specializing_work_;
  size_t most_kernels_;
  DiskCache disk_;
  Counts counts_;

  std::mutex mutex_;
  HashMap<std::string, Entry> kernels_;
  uint64_t uses_ = 0;
};

}  // namespace keyrail::codegen
