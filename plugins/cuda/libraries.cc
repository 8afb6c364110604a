#include "plugins/cuda/libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

namespace keyrail::cuda {
namespace {

namespace fs = std::filesystem;

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;

void* OpenChosen(const char* variable) {
  void* handle = dlopen(Setting(variable).c_str(), kFlags);
  if (handle == nullptr) Fail(KR_ERROR_DEVICE, "cannot open ", variable, ": ", dlerror());
  return handle;
}

// Where the file may be, from the best place on. NVIDIA's pip packages come before the system's
// search path, since a PyTorch that is imported later would have to use the same file.
std::vector<fs::path> Candidates(const char* name, int major, const std::string& file) {
  std::vector<fs::path> paths;
  // Those packages lie beside ours: this file is SITE/keyrail/lib/plugins/cuda.so.
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(&OpenChosen), &self) != 0) {
    const fs::path nvidia = (fs::path(self.dli_fname) / "../../../../nvidia").lexically_normal();
    for (const std::string& package : {Concat("cu", major), Concat("cuda_", name), Concat(name)}) {
      if (nvidia.is_absolute()) paths.push_back(nvidia / package / "lib" / file);
    }
  }
  paths.emplace_back(file);
  for (const std::string& root : {Setting("CUDA_HOME"), Setting("CUDA_PATH"),
                                  Setting("CONDA_PREFIX"), std::string("/usr/local/cuda")}) {
    if (!root.starts_with('/')) continue;
    for (const char* folder : {"lib64", "lib"}) paths.push_back(fs::path(root) / folder / file);
  }
  return paths;
}

// A library opens its companions by name, and does not always look in its own folder.
void OpenCompanions(const fs::path& library, const Component& component, int major) {
  const std::string version = Concat(".so.", major);
  std::error_code unreadable;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(library.parent_path(), unreadable)) {
    const std::string file = entry.path().filename();
    if (file.starts_with(component.companions) && file.find(version) != std::string::npos) {
      dlopen(entry.path().c_str(), kFlags);
    }
  }
}

std::string FileOf(void* handle) {
  link_map* map = nullptr;
  return dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}

void* Search(const Component& component, int major) {
  const std::string file = Concat("lib", component.name, ".so.", major);
  if (void* loaded = dlopen(file.c_str(), kFlags | RTLD_NOLOAD)) return loaded;
  for (const fs::path& path : Candidates(component.name, major, file)) {
    if (std::error_code unreadable; path.is_absolute()) {
      if (!fs::exists(path, unreadable)) continue;
      OpenCompanions(path, component, major);  // It may be linked against them.
    }
    if (void* handle = dlopen(path.c_str(), kFlags)) return handle;
  }
  return nullptr;
}

}  // namespace

std::string Setting(const char* variable) {
  const char* text = std::getenv(variable);
  return text != nullptr ? text : "";
}

Library Library::OpenDriver() {
  constexpr char kVariable[] = "KEYRAIL_CUDA_DRIVER";
  if (!Setting(kVariable).empty()) return {OpenChosen(kVariable), Setting(kVariable)};
  void* handle = dlopen("libcuda.so.1", kFlags);
  if (handle == nullptr) Fail(KR_ERROR_DEVICE, "there is no NVIDIA driver (", dlerror(), ")");
  return {handle, "libcuda.so.1"};
}

std::optional<Library> Library::Open(const Component& component, std::span<const int> majors) {
  const std::string chosen = Setting(component.variable);
  if (chosen == "none") return std::nullopt;
  void* handle = nullptr;
  for (const int major : majors) {
    if (!chosen.empty()) OpenCompanions(chosen, component, major);
    if (chosen.empty() && handle == nullptr) handle = Search(component, major);
  }
  if (!chosen.empty()) handle = OpenChosen(component.variable);
  if (handle == nullptr) return std::nullopt;
  // Only now is the folder known of one that was loaded already, or that the system has found.
  const std::string file = FileOf(handle);
  for (const int major : majors) OpenCompanions(file, component, major);
  return Library(handle, file);
}

void* Library::Find(const char* symbol) const { return dlsym(handle_, symbol); }

void* Library::Require(const char* symbol) const {
  void* address = Find(symbol);
  if (address == nullptr) {
    Fail(KR_ERROR_DEVICE, path_, " has no ", symbol, "; Keyrail needs CUDA 12 or later");
  }
  return address;
}

Driver Driver::From(const Library& library) {
  Driver table{};
  KEYRAIL_DRIVER_ENTRIES(KEYRAIL_BIND_ENTRY)
  // Before CUDA 12.8 there was only the first version, which has the same signature.
  const char* second = "cuEventElapsedTime_v2";
  table.cuEventElapsedTime = reinterpret_cast<decltype(&::cuEventElapsedTime)>(
      library.Require(library.Find(second) != nullptr ? second : "cuEventElapsedTime"));
  return table;
}

Nvrtc Nvrtc::From(const Library& library) {
  Nvrtc table{};
  KEYRAIL_NVRTC_ENTRIES(KEYRAIL_BIND_ENTRY)
  table.path = library.path();
  return table;
}

void FailInDriver(CUresult result, const char* function) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver.cuGetErrorName(result, &name);
  driver.cuGetErrorString(result, &text);
  Fail(result == CUDA_ERROR_OUT_OF_MEMORY ? KR_ERROR_MEMORY : KR_ERROR_DEVICE, function,
       " failed with ", name != nullptr ? name : Concat("error ", static_cast<int>(result)),
       text != nullptr ? Concat(" (", text, ")") : "");
}

}  // namespace keyrail::cuda
