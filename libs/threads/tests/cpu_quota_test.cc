#include "libs/threads/cpu_quota.h"

#include <filesystem>
#include <fstream>
#include <map>

#include "gtest/gtest.h"

namespace keyrail::threads {
namespace {

// The quota on a machine that has just these files.
std::optional<int64_t> QuotaWith(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "/machine";
  std::filesystem::remove_all(root);
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << "\n";
  }
  return CpuQuota(root);
}

TEST(CpuQuota, NoneWithoutALimit) {
  EXPECT_EQ(QuotaWith({}), std::nullopt);
  EXPECT_EQ(QuotaWith({{"sys/fs/cgroup/cpu.max", "max 100000"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"}}),
            std::nullopt);
}

TEST(CpuQuota, RoundsUp) {
  EXPECT_EQ(QuotaWith({{"sys/fs/cgroup/cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(QuotaWith({{"sys/fs/cgroup/cpu.max", "1000 100000"}}), 1);
}

TEST(CpuQuota, TheTightestGroupAboveDecides) {
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "0::/a/b/c"},
                       {"sys/fs/cgroup/a/cpu.max", "800000 100000"},
                       {"sys/fs/cgroup/a/b/cpu.max", "200000 100000"},
                       {"sys/fs/cgroup/a/b/c/cpu.max", "max 100000"},
                       {"sys/fs/cgroup/a/other/cpu.max", "100000 100000"}}),
            2);
}

TEST(CpuQuota, VersionOneBesideAnEmptyVersionTwo) {
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "5:cpuset:/other\n4:cpuacct,cpu:/job/step\n0::/"},
                       {"proc/self/mountinfo",
                        "30 25 0:26 / /my\\040groups rw shared:9 - cgroup cgroup rw,cpuacct,cpu"},
                       {"my groups/job/cpu.cfs_quota_us", "150000"},
                       {"my groups/job/cpu.cfs_period_us", "50000"},
                       {"my groups/other/cpu.cfs_quota_us", "1000"},
                       {"my groups/other/cpu.cfs_period_us", "50000"}}),
            3);
}

TEST(CpuQuota, AContainerSeesOnlyItsOwnPartOfTheTree) {
  EXPECT_EQ(QuotaWith({{"proc/self/cgroup", "4:cpu:/docker/abc/inner"},
                       {"proc/self/mountinfo",
                        "30 25 0:26 /docker/abc /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000"},
                       {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000"},
                       {"sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us", "200000"},
                       {"sys/fs/cgroup/cpu/inner/cpu.cfs_period_us", "100000"}}),
            2);
}

}  // namespace
}  // namespace keyrail::threads
