#include "core/dispatch/loader.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "core/base/immortal.h"
#include "core/dispatch/registration.h"
#include "keyrail/sdk/error.h"

namespace keyrail::core {
namespace {

namespace fs = std::filesystem;

struct Candidate {
  const KrPluginInfo* info;
  void* library;  // Null if it could not be opened.
};

std::vector<Candidate>& Candidates() {
  static absl::NoDestructor<std::vector<Candidate>> candidates;
  return *candidates;
}

// The system's loader maps a truncated library and then dies of SIGBUS, so look first.
void CheckLibraryFile(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  if (error) Fail(KR_ERROR_PLUGIN, "it cannot be read: ", error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) Fail(KR_ERROR_PLUGIN, "it cannot be opened for reading");
  const auto read = [&](auto& record, uint64_t offset) {
    file.seekg(static_cast<std::streamoff>(offset));
    return static_cast<bool>(file.read(reinterpret_cast<char*>(&record), sizeof(record)));
  };
  ElfW(Ehdr) header{};
  if (!read(header, 0) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
    Fail(KR_ERROR_PLUGIN, "it is not a shared library");
  }
  if (header.e_phentsize != sizeof(ElfW(Phdr))) return;  // Another machine's; dlopen says so.
  for (uint64_t i = 0; i < header.e_phnum; ++i) {
    ElfW(Phdr) segment{};
    if (!read(segment, header.e_phoff + i * sizeof(segment)) || segment.p_offset > size ||
        segment.p_filesz > size - segment.p_offset) {
      Fail(KR_ERROR_PLUGIN, "it is truncated");
    }
  }
}

void* OpenLibrary(const fs::path& path) {
  CheckLibraryFile(path);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Fail(KR_ERROR_PLUGIN, "it cannot be loaded: ", dlerror());
  return library;
}

void Initialize(void* library, KrPlugin& plugin) {
  auto* init =
      reinterpret_cast<decltype(&keyrail_plugin_init)>(dlsym(library, "keyrail_plugin_init"));
  if (init == nullptr) {
    Fail(KR_ERROR_PLUGIN, "it is not a plugin: it does not export keyrail_plugin_init");
  }
  RegisterAllOrNothing(plugin, [&] { Check(init(api, &plugin)); });
}

// Trying a file again replaces its earlier refusal.
const KrPluginInfo& Record(const KrPluginInfo& info, void* library) {
  const Candidate candidate = {NewImmortal<KrPluginInfo>(info), library};
  const auto earlier = std::ranges::find_if(Candidates(), [&](const Candidate& other) {
    return other.info->error != nullptr && std::string_view(other.info->path) == info.path;
  });
  if (earlier != Candidates().end()) {
    *earlier = candidate;
  } else {
    Candidates().push_back(candidate);
  }
  return *candidate.info;
}

void TryFolder(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".so") files.push_back(entry.path());
  }
  std::ranges::sort(files);
  for (const fs::path& file : files) TryPlugin(file);
}

}  // namespace

const KrPluginInfo& TryPlugin(const std::string& given) {
  const RegistryLock lock;
  // Undoing the outer plugin could not undo this one.
  if (RegisteringPlugin() != nullptr)
    Fail(KR_ERROR_PLUGIN, "a plugin cannot load another while it registers");
  // Absolute, or dlopen would search the system's folders for a bare name.
  std::error_code no_working_directory;
  const fs::path path = fs::absolute(given, no_working_directory);
  KrPlugin plugin;
  void* library = nullptr;
  const char* refusal = nullptr;
  try {
    library = OpenLibrary(path);
    for (const Candidate& earlier : Candidates()) {
      if (earlier.library == library && earlier.info->error == nullptr) return *earlier.info;
    }
    Initialize(library, plugin);
  } catch (const Error& error) {
    refusal = ImmortalString(error.Text());
  } catch (const std::exception&) {
    refusal = ImmortalString(Error(CurrentError()).what());
  }
  absl::Cleanup unrecorded = [&plugin] { UndoAll(plugin); };
  const char* name = plugin.name != nullptr ? plugin.name : ImmortalString(path.stem().native());
  const KrPluginInfo& info = Record({name, ImmortalString(path.native()), refusal}, library);
  std::move(unrecorded).Cancel();
  return info;
}

void TryDefaultPlugins() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&TryDefaultPlugins), &self) != 0) {
    TryFolder(fs::path(self.dli_fname).parent_path() / "plugins");
  }
  const char* list = std::getenv("KEYRAIL_PLUGIN_PATH");
  for (const std::string_view entry :
       absl::StrSplit(list != nullptr ? list : "", ':', absl::SkipEmpty())) {
    std::error_code missing;
    if (fs::is_directory(entry, missing)) {
      TryFolder(entry);
    } else {
      TryPlugin(std::string(entry));
    }
  }
}

const KrPluginInfo* PluginAt(int32_t index) {
  const RegistryLock lock;
  return index >= 0 && index < std::ssize(Candidates()) ? Candidates()[index].info : nullptr;
}

std::string LatestRefusal() {
  const RegistryLock lock;
  const KrPluginInfo* latest = nullptr;
  for (const auto& candidate : Candidates()) {
    if (candidate.info->error != nullptr) latest = candidate.info;
  }
  return latest != nullptr ? Concat("; ", latest->path, " was refused: ", latest->error) : "";
}

void BeginPlugin(KrPlugin* plugin, const char* name, uint64_t abi_version) {
  const RegistryLock lock;
  if (plugin == nullptr) Fail(KR_ERROR_PLUGIN, "kr_plugin_begin is for keyrail_plugin_init");
  const auto refuse = [&](const auto&... parts) {
    plugin->failure = Concat(parts...);
    Fail(KR_ERROR_PLUGIN, *plugin->failure);
  };
  if (name == nullptr || *name == '\0') refuse("it has no name");
  plugin->name = ImmortalString(name);
  plugin->abi_version = abi_version;
  if (abi_version > KR_ABI_VERSION) {
    refuse("it needs ABI version ", abi_version, ", and this Keyrail has version ", KR_ABI_VERSION,
           "; upgrade Keyrail");
  }
  for (const Candidate& other : Candidates()) {
    if (other.info->error == nullptr && std::string_view(other.info->name) == name) {
      refuse("a plugin named '", name, "' is already loaded, from ", other.info->path);
    }
  }
}

}  // namespace keyrail::core
