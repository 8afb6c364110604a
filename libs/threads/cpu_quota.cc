#include "libs/threads/cpu_quota.h"

#include <fstream>
#include <sstream>
#include <string_view>
#include <vector>

namespace keyrail::threads {
namespace {

enum Version : uint8_t { kV1, kV2 };

struct Mount {
  Version version;
  std::string top;  // The group that it shows at its folder.
  std::string folder;
};

bool ListsCpu(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

// The kernel writes a space in a path as \040.
std::string Unescaped(std::string path) {
  for (size_t at = 0; (at = path.find("\\040", at)) != std::string::npos;) path.replace(at, 4, " ");
  return path;
}

std::vector<Mount> FindMounts(const std::string& root) {
  std::vector<Mount> mounts = {{kV2, "/", "/sys/fs/cgroup"},
                               {kV1, "/", "/sys/fs/cgroup/cpu"},
                               {kV1, "/", "/sys/fs/cgroup/cpu,cpuacct"}};
  std::ifstream table(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string top;
    std::string folder;
    fields >> skipped >> skipped >> skipped >> top >> folder;
    while (fields && skipped != "-") fields >> skipped;
    std::string type;
    std::string options;
    fields >> type >> skipped >> options;
    if (type == "cgroup2" || (type == "cgroup" && ListsCpu(options))) {
      mounts.push_back({type == "cgroup" ? kV1 : kV2, Unescaped(top), Unescaped(folder)});
    }
  }
  return mounts;
}

// From lines such as "4:cpu,cpuacct:/jobs/7" for v1, and "0::/jobs/7" for v2.
std::string FindGroup(const std::string& root, Version version) {
  std::ifstream table(root + "/proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(table, id, ':') &&
                                           std::getline(table, controllers, ':') &&
                                           std::getline(table, group);) {
    if (version == kV1 ? ListsCpu(controllers) : controllers.empty()) return group;
  }
  return "";
}

// "" for the mount's own folder, which is also all that can be seen of a group outside the mount.
std::string PathInside(const Mount& mount, const std::string& group) {
  const std::string top = mount.top == "/" ? "" : mount.top;
  if (!group.starts_with(top + "/") || group.find("/..") != std::string::npos) return "";
  return group.substr(top.size());
}

std::optional<int64_t> QuotaIn(const std::string& folder, Version version) {
  int64_t quota = 0;  // No limit is -1 or "max".
  int64_t period = 0;
  if (version == kV2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional((quota - 1) / period + 1) : std::nullopt;
}

}  // namespace

std::optional<int64_t> CpuQuota(const std::string& root) {
  const std::string groups[] = {FindGroup(root, kV1), FindGroup(root, kV2)};
  std::optional<int64_t> least;
  for (const Mount& mount : FindMounts(root)) {
    const std::string folder = root + mount.folder;
    for (std::string path = PathInside(mount, groups[mount.version]);;
         path.resize(path.rfind('/'))) {
      const std::optional<int64_t> quota = QuotaIn(folder + path, mount.version);
      if (quota && (!least || *quota < *least)) least = quota;
      if (path.empty()) break;
    }
  }
  return least;
}

}  // namespace keyrail::threads
