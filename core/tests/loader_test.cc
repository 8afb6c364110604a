#include <filesystem>
#include <fstream>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

namespace fs = std::filesystem;
using testing::EndsWith;
using testing::HasSubstr;

fs::path Built(const std::string& name) { return "core/testing/" + name + ".so"; }
fs::path Scratch(const std::string& name) { return fs::path(testing::TempDir()) / name; }

std::string Refusal(const fs::path& path) {
  const KrPluginInfo* info = nullptr;
  const std::string text =
      ErrorOf(KR_ERROR_PLUGIN, [&] { Check(api->plugin_load(path.c_str(), &info)); });
  EXPECT_THAT(text, HasSubstr(path.filename()));
  return info->error;
}

int CountPlugins() {
  int count = 0;
  while (api->plugin_at(count) != nullptr) ++count;
  return count;
}

// Everything that a plugin could have changed.
std::string Snapshot() {
  Results parts(5);
  Check(api->op_list(parts.data()));
  Check(api->key_list(parts.data() + 1));
  Check(api->device_list(parts.data() + 2));
  Check(api->op_kernels(Op("add").get(), parts.data() + 3));
  Check(api->attribute_get(Op("add").get(), "half_way", parts.data() + 4));
  return FormatValue(ListValue(parts.span()));
}

TEST(Loader, RefusesFilesThatAreNotPlugins) {
  std::ofstream(Scratch("text.so")) << std::string(200, 'x');
  fs::copy_file(Built("toy"), Scratch("cut.so"));
  fs::permissions(Scratch("cut.so"), fs::perms::owner_all);
  fs::resize_file(Scratch("cut.so"), 5000);
  EXPECT_EQ(Refusal(Scratch("text.so")), "it is not a shared library");
  EXPECT_EQ(Refusal(Scratch("cut.so")), "it is truncated");
  EXPECT_THAT(Refusal(Scratch("missing.so")), HasSubstr("No such file"));
  EXPECT_THAT(Refusal(Built("not_a_plugin")), EndsWith("does not export keyrail_plugin_init"));
}

TEST(Loader, RefusesANewerAbi) {
  EXPECT_THAT(Refusal(Built("newer_abi")),
              HasSubstr(Concat("needs ABI version ", KR_ABI_VERSION + 1)));
  EXPECT_EQ(keyrail_get_api(KR_ABI_VERSION + 1), nullptr);
}

TEST(Loader, FailureHalfWayLeavesNothingBehind) {
  const std::string before = Snapshot();
  const int plugins = CountPlugins();
  EXPECT_EQ(Refusal(Built("half_way")), "its firmware is missing");
  EXPECT_EQ(Refusal(Built("half_way")), "its firmware is missing");
  EXPECT_EQ(Snapshot(), before);
  EXPECT_EQ(CountPlugins(), plugins + 1);
  EXPECT_THAT(Elements(Op("add")(Sequence({1}), 1)), testing::ElementsAre(2));
  ErrorOf(KR_ERROR_DEVICE, [] { Check(api->device_check(GetDevice("half_way"))); });
}

TEST(Loader, LoadsAFileOnceAndANameOnce) {
  const KrDevice* named_early = GetDevice("toy");
  const KrPluginInfo* first = nullptr;
  const KrPluginInfo* second = nullptr;
  Check(api->plugin_load(Built("toy").c_str(), &first));
  Check(api->plugin_load(Built("toy").c_str(), &second));
  EXPECT_EQ(first, second);
  Check(api->device_check(named_early));
  fs::copy_file(Built("toy"), Scratch("twin.so"));
  EXPECT_THAT(Refusal(Scratch("twin.so")), HasSubstr("a plugin named 'toy' is already loaded"));
}

TEST(Loader, SearchesThePathButNeverTheWorkingDirectory) {
  fs::create_directory(Scratch("folder"));
  fs::copy_file(Built("counting_mode"), Scratch("folder/counting.so"));
  const fs::path home = fs::current_path();
  fs::current_path(Scratch("folder"));
  setenv("KEYRAIL_PLUGIN_PATH", "::", 1);
  Check(api->plugin_load_default());
  EXPECT_EQ(api->op_find("counting::new"), nullptr);
  fs::current_path(home);
  setenv("KEYRAIL_PLUGIN_PATH", Scratch("folder").c_str(), 1);
  Check(api->plugin_load_default());
  EXPECT_NE(api->op_find("counting::new"), nullptr);
}

}  // namespace
}  // namespace keyrail::test
