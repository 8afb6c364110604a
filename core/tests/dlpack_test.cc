#include <cstring>

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class DLPack : public testing::Test {
 protected:
  Tensor Import(uint32_t flags = 0) {
    Tensor tensor;
    Check(api->dlpack_import(
        &source_, flags, [](void* count) { ++*static_cast<int*>(count); }, &releases_,
        tensor.Out()));
    return tensor;
  }
  std::string Refusal() {
    return ErrorOf(KR_ERROR_BUFFER, [&] { Import(); });
  }

  float data_[6] = {1, 2, 3, 4, 5, 6};
  int64_t size_ = 3;
  int64_t stride_ = 1;
  int releases_ = 0;
  DLTensor source_ = {data_, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size_, &stride_, 0};
};

TEST_F(DLPack, SharesMemoryAndReleasesItOnce) {
  stride_ = -2;
  source_.byte_offset = 5 * sizeof(float);
  Tensor tensor = Import();
  EXPECT_EQ(tensor->storage->nbytes, 5 * sizeof(float));
  Tensor view = Op("flip")(tensor);
  tensor = nullptr;
  Op("add_")(view, 10);
  EXPECT_THAT(data_, ElementsAre(1, 12, 3, 14, 5, 16));
  EXPECT_EQ(releases_, 0);
  view = nullptr;
  EXPECT_EQ(releases_, 1);
}

TEST_F(DLPack, AcceptsWhatTheStandardLeavesOut) {
  source_.strides = nullptr;
  EXPECT_THAT(Elements(Import()), ElementsAre(1, 2, 3));
  size_ = 0;
  source_.data = nullptr;
  EXPECT_EQ(Import()->numel, 0);
  source_ = {data_, {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, nullptr, nullptr, sizeof(float)};
  EXPECT_THAT(Elements(Import()), ElementsAre(2));
  EXPECT_EQ(releases_, 3);
}

TEST_F(DLPack, RefusesWithTheCauseAndReleasesNothing) {
  const DLTensor valid = source_;
  const auto refusal = [&](auto spoil) {
    source_ = valid;
    size_ = 3;
    stride_ = 1;
    spoil();
    return Refusal();
  };
  EXPECT_THAT(refusal([&] { source_.dtype.lanes = 4; }), HasSubstr("4 lanes"));
  EXPECT_THAT(refusal([&] { source_.ndim = 65; }), HasSubstr("not 65"));
  EXPECT_THAT(refusal([&] { source_.shape = nullptr; }), HasSubstr("shape is null"));
  EXPECT_THAT(refusal([&] { source_.data = nullptr; }), HasSubstr("pointer is null"));
  EXPECT_THAT(refusal([&] { size_ = INT64_MIN; }), HasSubstr("negative"));
  EXPECT_THAT(refusal([&] { stride_ = INT64_MIN; }), HasSubstr("overflows"));
  EXPECT_THAT(refusal([&] { stride_ = INT64_MAX; }), HasSubstr("overflows"));
  EXPECT_THAT(refusal([&] { source_.byte_offset = UINT64_MAX - 3; }), HasSubstr("overflows"));
  EXPECT_THAT(refusal([&] { source_.device = {kDLMetal, 0}; }), HasSubstr("(8, 0)"));
  EXPECT_THAT(refusal([&] { source_.device = {kDLExtDev, 0}; }), HasSubstr("kDLExtDev"));
  EXPECT_EQ(releases_, 0);
}

TEST_F(DLPack, CopiesMisalignedDataOnlyIfAllowed) {
  alignas(float) char bytes[sizeof(data_) + 1];
  std::memcpy(bytes + 1, data_, sizeof(data_));
  source_.data = bytes + 1;
  EXPECT_THAT(Refusal(), HasSubstr("not aligned"));
  const Tensor copy = Import(KR_IMPORT_MAY_COPY);
  EXPECT_EQ(releases_, 1);
  EXPECT_THAT(Elements(copy), ElementsAre(1, 2, 3));
}

TEST_F(DLPack, SeparateImportsOfOneArrayAreAliases) {
  size_ = 5;
  const Tensor head = Import();
  source_.data = data_ + 1;
  Op("add_")(Import(), head);
  EXPECT_THAT(data_, ElementsAre(1, 3, 5, 7, 9, 11));
}

TEST_F(DLPack, ReadOnlySurvivesViewsAndExport) {
  const Tensor view = Op("flip")(Import(KR_IMPORT_READ_ONLY));
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { Op("fill_")(view, 0); }), HasSubstr("read-only"));
  DLManagedTensorVersioned* managed = nullptr;
  Check(api->dlpack_export(view.get(), 0, &managed));
  EXPECT_EQ(managed->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  managed->deleter(managed);
  DLManagedTensor* legacy = nullptr;
  ErrorOf(KR_ERROR_BUFFER, [&] { Check(api->dlpack_export_legacy(view.get(), &legacy)); });
}

TEST_F(DLPack, ExportOutlivesTheTensorAndComesBackToTheSameStorage) {
  Tensor tensor = Op("slice")(Sequence({2, 3}), Borrow({Range(1, 2)}));
  const KrStorage* storage = tensor->storage;
  DLManagedTensorVersioned* managed = nullptr;
  Check(api->dlpack_export(tensor.get(), 0, &managed));
  Op("transpose_")(tensor);
  tensor = nullptr;
  EXPECT_EQ(managed->dl_tensor.byte_offset, 0);
  EXPECT_EQ(managed->dl_tensor.shape[1], 3);
  EXPECT_EQ(*static_cast<float*>(managed->dl_tensor.data), 4);

  Check(api->dlpack_recognize(managed, 1, tensor.Out()));
  EXPECT_EQ(tensor->storage, storage);
  ErrorOf(KR_ERROR_BUFFER, [&] { Check(api->storage_grow(tensor->storage, 1000)); });
  managed->deleter(managed);
  Check(api->storage_grow(tensor->storage, 1000));

  const DLManagedTensorVersioned foreign = {};
  Check(api->dlpack_recognize(&foreign, 1, tensor.Out()));
  EXPECT_FALSE(tensor);
}

TEST_F(DLPack, LongChainOfImportsIsFreedInBoundedStack) {
  Tensor last = Import();
  for (int i = 0; i < 200'000; ++i) {
    KrObject* owner = &last.Release()->object;
    Check(api->dlpack_import(
        &source_, 0, [](void* held) { api->release(static_cast<KrObject*>(held)); }, owner,
        last.Out()));
  }
  last = nullptr;
  EXPECT_EQ(releases_, 1);
}

TEST_F(DLPack, CopyOfBytesRefusesRangesThatOverlap) {
  const Tensor head = Import();
  source_.data = data_ + 2;
  const Tensor tail = Import();
  const auto copy = [&](const Tensor& to, uint64_t offset, uint64_t nbytes) {
    Check(api->storage_copy(to->storage, offset, head->storage, 0, nbytes));
  };
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { copy(head, 4, 8); }), HasSubstr("overlap"));
  EXPECT_THAT(ErrorOf(KR_ERROR_VALUE, [&] { copy(tail, 0, 12); }), HasSubstr("overlap"));
  copy(tail, 0, 8);
  EXPECT_THAT(data_, ElementsAre(1, 2, 1, 2, 5, 6));
}

}  // namespace
}  // namespace keyrail::test
