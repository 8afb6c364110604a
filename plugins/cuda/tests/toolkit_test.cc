// The kernels through the real NVRTC, and the tables against the real libraries' exports.
#include <cstdlib>
#include <regex>

#include "core/testing/host.h"
#include "plugins/cuda/blas.h"
#include "plugins/cuda/compiler.h"

namespace keyrail::cuda {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

constexpr uint8_t kComputeTypes[] = {kInt32,   kInt64,   kUInt32,    kUInt64,
                                     kFloat32, kFloat64, kComplex64, kComplex128};

const Compiler& RealCompiler() {
  static const Compiler compiler(
      Nvrtc::From(
          Library::OpenToolkit("nvrtc", "nvrtc-builtins", "KEYRAIL_CUDA_NVRTC", CUDA_VERSION)),
      DiskCache());
  return compiler;
}

Settings Variant(Family family, uint8_t compute, Operation operation, uint8_t dtype) {
  return {.family = family,
          .compute = compute,
          .operation = operation,
          .out = dtype,
          .in = {dtype, dtype},
          .rank = 1,
          .folded_rank = 1,
          .pack = static_cast<uint8_t>(kPackBytes / SizeOf(dtype))};
}

void ExpectMachineCode(const Settings& settings) {
  for (const int capability : {80, 90}) {
    EXPECT_THAT(RealCompiler().Image(settings, capability), StartsWith("\177ELF"));
  }
}

TEST(Libraries, ExportEveryEntryUnderItsVersionedName) {
  EXPECT_NO_THROW(Driver::From(Library::OpenDriver()));
  EXPECT_NO_THROW(CheckBlasEntries(
      Library::OpenToolkit("cublas", "cublasLt", "KEYRAIL_CUDA_CUBLAS", CUDA_VERSION)));
  const Library stub = Library::OpenDriver();
  EXPECT_EQ(reinterpret_cast<void*>(Driver::From(stub).cuMemAlloc), stub.Find("cuMemAlloc_v2"));
}

// The compiler checks all of a template, whichever operation the settings choose, except the
// pointwise formulas.
TEST(Nvrtc, CompilesEachFamilyInEachType) {
  for (const uint8_t type : kComputeTypes) {
    ExpectMachineCode(Variant(kMapFamily, type, kPow, type));
    ExpectMachineCode(Variant(kMapFamily, type, kEveryFormula, type));
    ExpectMachineCode(Variant(kReduceFamily, type, type < kComplex64 ? kArgMax : kMean, type));
    ExpectMachineCode(Variant(kScanFamily, type, kMultiply, type));
  }
  for (const uint8_t dtype : {kFloat16, kBFloat16, kFloat32, kFloat64}) {
    const uint8_t type = dtype == kFloat64 ? kFloat64 : kFloat32;
    ExpectMachineCode(
        Variant(kNormalizeFamily, type, dtype % 2 == 0 ? kSoftmax : kLayerNorm, dtype));
    ExpectMachineCode(Variant(kDrawFamily, type, dtype % 2 == 0 ? kUniform : kNormal, dtype));
  }
  ExpectMachineCode(Variant(kDrawFamily, kUInt64, kIntegers, kInt8));
  ExpectMachineCode(Variant(kRangeFamily, kUInt64, kCopy, kInt32));
  ExpectMachineCode(Variant(kRangeFamily, kFloat64, kCopy, kFloat16));
  for (const Family family :
       {kGatherFamily, kResolveFamily, kClaimFamily, kPutFamily, kExpandFamily, kVerifyFamily}) {
    ExpectMachineCode(Variant(family, kInt64, kCopy, kInt32));
  }
}

TEST(Nvrtc, CompilesNarrowTypesAndWideLayouts) {
  for (const auto& [dtype, type] :
       {std::pair(kBool, kUInt32), std::pair(kInt8, kInt32), std::pair(kFloat16, kFloat32),
        std::pair(kBFloat16, kFloat32)}) {
    Settings settings = Variant(kMapFamily, type, kAdd, dtype);
    settings.rank = kMaxRank;
    settings.wide = 1;
    ExpectMachineCode(settings);
  }
}

int Count(const std::string& text, const char* pattern) {
  const std::regex regex(pattern);
  return static_cast<int>(std::distance(std::sregex_iterator(text.begin(), text.end(), regex), {}));
}

TEST(Nvrtc, MakesSixteenByteAccessesAndFoldsTheSettingsAway) {
  for (const uint8_t dtype : {kFloat16, kFloat32}) {
    const std::string ptx = RealCompiler().Ptx(Variant(kMapFamily, kFloat32, kAdd, dtype), 90);
    EXPECT_EQ(Count(ptx, R"(ld\.global)"), 2);
    EXPECT_EQ(Count(ptx, R"((ld|st)\.global(\.nc)?\.(v2\..64|v4\..32))"), 3) << ptx;
    EXPECT_EQ(Count(ptx, R"(\bbra\b)"), 1);
    EXPECT_THAT(ptx, Not(HasSubstr(".local")));
  }
}

TEST(Nvrtc, ReducesByShufflesWithNoLocalMemory) {
  const std::string ptx = RealCompiler().Ptx(Variant(kReduceFamily, kFloat32, kAdd, kFloat32), 90);
  EXPECT_THAT(ptx, HasSubstr("shfl.sync"));
  EXPECT_EQ(Count(ptx, R"(ld\.global)"), Count(ptx, R"(ld\.global(\.nc)?\.(v2\..64|v4\..32))"));
  EXPECT_THAT(ptx, Not(HasSubstr(".local")));
}

TEST(Nvrtc, GivesPtxForAGpuThatIsNewerThanIt) {
  EXPECT_THAT(RealCompiler().Image(Variant(kExpandFamily, kInt64, kCopy, kInt64), 990),
              HasSubstr(".entry KeyrailExpand"));
}

}  // namespace
}  // namespace keyrail::cuda
