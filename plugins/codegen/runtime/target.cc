#include "plugins/codegen/runtime/target.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "keyrail/sdk/value.h"
#include "plugins/codegen/language/tokens.h"
#include "plugins/codegen/runtime/growing_list.h"

namespace keyrail::codegen {
namespace {

constexpr int kMostThreads = 256;
constexpr int64_t kSpecializingWork = 1 << 14;
constexpr int64_t kMostKernels = 2048;
constexpr int64_t kMostDiskBytes = int64_t{1} << 30;

constinit GrowingList<Target> targets;
constinit std::mutex new_target_mutex;

int64_t NumberSetting(const char* variable, int64_t usual) {
  const char* text = std::getenv(variable);
  int64_t number = usual;
  if (text != nullptr && (!absl::SimpleAtoi(text, &number) || number < 0)) {
    Fail(KR_ERROR_VALUE, variable, " has to be a whole number from 0 up, not '", text, "'");
  }
  return number;
}

std::filesystem::path CacheFolder(const Backend& backend) {
  const std::string variable = Concat("KEYRAIL_", absl::AsciiStrToUpper(backend.name), "_CACHE");
  if (const char* chosen = std::getenv(variable.c_str())) return chosen;
  for (const auto& [root_variable, below] :
       {std::pair("XDG_CACHE_HOME", "."), std::pair("HOME", ".cache")}) {
    const char* root = std::getenv(root_variable);
    if (root != nullptr && root[0] == '/') {
      return std::filesystem::path(root) / below / "keyrail/kernels";
    }
  }
  return {};
}

int PowerOfTwoUpTo(int32_t given, int most) {
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(given, 1, most)));
}

Dialect DialectOf(const KrDevice* device, const Backend& backend) {
  KrDialect given = {.size = sizeof(given)};
  if (backend.compiler.describe != nullptr) Check(backend.compiler.describe(device, &given));
  const uint64_t dtypes = backend.driver.dtypes;
  Dialect dialect = {
      .identity = given.identity != nullptr ? given.identity : "",
      .preamble = given.preamble != nullptr ? given.preamble : "",
      .has_float64 = (given.flags & KR_DIALECT_NO_FLOAT64) == 0 &&
                     (dtypes == 0 || (dtypes & KR_DTYPE_BIT(KR_DTYPE_FLOAT64)) != 0),
      .threads = PowerOfTwoUpTo(given.threads, kMostThreads),
      .vector_bytes = given.vector_bytes >= 16 ? PowerOfTwoUpTo(given.vector_bytes, 64) : 0,
      .units = std::max(given.units, 1)};
  dialect.warp = given.warp <= dialect.threads ? PowerOfTwoUpTo(given.warp, kMostThreads) : 1;

  const auto require = [&](bool is_needed, std::initializer_list<const char*> macros) {
    for (const char* macro : macros) {
      if (is_needed && !DefinesMacro(dialect.preamble, macro)) {
        Fail(KR_ERROR_PLUGIN, "the preamble of ", device->label, "'s dialect has to define ",
             macro);
      }
    }
  };
  require(dialect.threads > 1, {"KR_KERNEL", "KR_SHARED", "KR_BARRIER"});
  require(DefinesMacro(dialect.preamble, "KR_KERNEL"), {"KR_GROUP", "KR_THREAD"});
  require(dialect.warp > 1, {"KR_SHUFFLE"});
  return dialect;
}

}  // namespace

Target& Target::Of(const KrDevice* device) {
  const auto is_wanted = [&](const Target& target) { return target.device_ == device; };
  if (Target* found = targets.Find(is_wanted)) return *found;
  api->yield();
  const std::lock_guard lock(new_target_mutex);
  Target* found = targets.Find(is_wanted);
  return found != nullptr ? *found : targets.Add(device);
}

Target::Target(const KrDevice* device)
    : device_(device),
      backend_(BackendOf(device)),
      dialect_(DialectOf(device, backend_)),
      specializing_work_(NumberSetting("KEYRAIL_KERNEL_SPECIALIZE", kSpecializingWork)),
      most_kernels_(NumberSetting("KEYRAIL_KERNEL_COUNT", kMostKernels)),
      disk_(dialect_.identity.empty() ? "" : CacheFolder(backend_),
            NumberSetting("KEYRAIL_KERNEL_CACHE_BYTES", kMostDiskBytes)) {}

Target::Kernel Target::Find(std::string_view key, absl::FunctionRef<std::string()> write_source) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) {
      found->second.last_use = ++uses_;
      return found->second.kernel;
    }
  }
  // Threads that get here together each compile, which is better than making all others wait.
  api->yield();
  const std::string source = write_source();
  Kernel kernel = source.empty() ? nullptr : Build(source);
  Kernel dropped;  // It is unloaded after the lock is released.
  const std::lock_guard lock(mutex_);
  kernels_.try_emplace(std::string(key), Entry{kernel, ++uses_});
  if (kernels_.size() > most_kernels_) {
    const auto oldest = std::min_element(kernels_.begin(), kernels_.end(), [](auto& a, auto& b) {
      return a.second.last_use < b.second.last_use;
    });
    dropped = std::move(oldest->second.kernel);
    kernels_.erase(oldest);
  }
  return kernel;
}

Target::Kernel Target::Build(const std::string& source) {
  const std::string key = Concat(source, backend_.name, " ", dialect_.identity);
  if (const std::optional<std::string> image = disk_.Find(key)) {
    Kernel kernel;
    api->error_free(Protect([&] { kernel = Load(*image); }));
    if (kernel.use_count() > 0) {
      ++counts_.read_from_disk;
      return kernel;
    }
  }
  Value image;
  if (KrError* owned = backend_.compiler.compile(device_, source.c_str(), image.Out())) {
    Error error(owned);
    if (error.code() == KR_ERROR_MEMORY || error.code() == KR_ERROR_DECLINED) throw error;
    Fail(error.code(), "a kernel for ", device_->label, " did not compile:\n", error.what(),
         "\nIts source is:\n", source);
  }
  if (image->tag != KR_STRING) {
    Fail(KR_ERROR_PLUGIN, backend_.name, "'s `compile` has to give the image as a string");
  }
  Kernel kernel = Load(StringOf(*image));
  ++counts_.compiled;
  disk_.Store(key, StringOf(*image));
  return kernel;
}

Target::Kernel Target::Load(std::string_view image) const {
  void* handle = nullptr;
  Check(backend_.compiler.load(device_, image.data(), image.size(), &handle));
  return {handle, [this](void* loaded) {
            if (backend_.compiler.unload != nullptr) backend_.compiler.unload(device_, loaded);
          }};
}

}  // namespace keyrail::codegen
