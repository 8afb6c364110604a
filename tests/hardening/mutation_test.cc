// Quick, seeded runs of the fuzz targets, and inputs that once broke them.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "core/testing/host.h"
#include "tests/hardening/fuzzing.h"

namespace keyrail::test {
namespace {

constexpr int kInputs = 20'000;

TEST(SchemaFuzzing, MutantsAreDefinedOrRefused) {
  std::vector<std::string> words;
  std::vector<std::string> schemas;
  std::ifstream dictionary("tests/hardening/schema_words.txt");
  for (std::string line; std::getline(dictionary, line);) {
    words.push_back(line.substr(1, line.size() - 2));
    if (TrySchema(words.back())) schemas.push_back(words.back());
  }
  ASSERT_EQ(schemas.size(), 3);

  std::mt19937 random(1);
  for (int i = 0; i < kInputs; ++i) {
    std::string text = schemas[random() % schemas.size()];
    const size_t at = random() % text.size();
    const size_t erased = random() % 4 == 0 ? random() % 12 : 0;
    const std::string byte(1, static_cast<char>(random()));
    text.replace(at, erased, random() % 4 == 0 ? byte : words[random() % words.size()]);
    ASSERT_NO_THROW(if (TrySchema(text)) schemas.push_back(text)) << text;
  }
  EXPECT_GT(schemas.size(), kInputs / 50);
  EXPECT_LT(schemas.size(), kInputs / 2);
}

TEST(DLPackFuzzing, RandomTensorsAreImportedOrRefused) {
  std::mt19937 random(1);
  int imported = 0;
  for (int i = 0; i < kInputs; ++i) {
    std::string bytes(48, 0);
    for (char& byte : bytes) byte = static_cast<char>(random());
    ASSERT_NO_THROW(imported += TryDLPackImport(bytes) ? 1 : 0) << i;
  }
  EXPECT_GT(imported, kInputs / 4);
  EXPECT_LT(imported, kInputs * 9 / 10);
}

TEST(DLPackFuzzing, TheSearchForOverlapsIsBounded) {
  // No two sums of these strides are equal, which a search finds out in about 3^30 steps.
  SizeVector strides;
  for (int i = 0; i < 30; ++i) strides.push_back((int64_t{1} << 40) + (int64_t{1} << i));
  const SizeVector shape = SizeVector::Filled(30, 2);
  const Tensor tangled =
      NewTensor(api->device_host(), MakeLayout(KR_DTYPE_INT8, shape, strides), KR_STORAGE_NO_DATA);
  const KrValue args[] = {Borrow(tangled), kr_int(0)};
  const auto write = [&] { Check(api->infer(Op("copy_").get(), args, nullptr, Value().Out())); };
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, write), testing::HasSubstr("too tangled"));
}

}  // namespace
}  // namespace keyrail::test
