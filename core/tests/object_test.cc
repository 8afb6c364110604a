#include <thread>

#include "core/testing/host.h"
#include "keyrail/sdk/format.h"

namespace keyrail::test {
namespace {

struct Link {
  static constexpr char kTypeName[] = "link";
  Link(Object next, int* deaths) : next(std::move(next)), deaths(deaths) {}
  ~Link() { ++*deaths; }
  void Visit(KrVisitor visitor, void* context) const { visitor(next.get(), context); }

  Object next;
  int* deaths;
};

TEST(Object, WeakReferenceOutlivesIt) {
  int deaths = 0;
  Object object = MakeObject<Link>(nullptr, &deaths);
  const WeakRef weak(object.get());
  EXPECT_EQ(weak.Lock().get(), object.get());
  EXPECT_EQ(kr_use_count(object.get()), 1);
  object = nullptr;
  EXPECT_EQ(deaths, 1);
  EXPECT_TRUE(weak.expired());
  EXPECT_FALSE(weak.Lock());
}

TEST(Object, LongChainDiesWithBoundedStack) {
  constexpr int kLength = 300'000;
  int deaths = 0;
  Object head;
  for (int i = 0; i < kLength; ++i) head = MakeObject<Link>(std::move(head), &deaths);
  head = nullptr;
  EXPECT_EQ(deaths, kLength);
}

TEST(Object, UnwrapChecksTheType) {
  EXPECT_EQ(ErrorOf(KR_ERROR_TYPE, [] { Unwrap<Link>(NewToken().get()); }),
            "expected a link, got token");
}

TEST(Value, CopyOwnsEverythingInside) {
  const Tensor tensor = Sequence({2});
  Value copy;
  {
    const std::string text = "abc";
    const std::vector<double> parts = {1, -2};
    const Range range(kr_none(), kr_int(3));
    const std::vector<KrValue> items = {Borrow(tensor), StringValue(text), kr_complex(parts.data()),
                                        range, kr_uint(UINT64_MAX)};
    copy = Value::Copy(ListValue(items));
    EXPECT_TRUE(Identical(*copy, ListValue(items)));
  }
  EXPECT_EQ(FormatValue(*copy), "[float32[2], 'abc', (1.0-2.0j), :3, 18446744073709551615]");
  EXPECT_EQ(kr_use_count(&tensor->object), 2);
  copy = Value();
  EXPECT_EQ(kr_use_count(&tensor->object), 1);
}

TEST(Attachments, EachOwnerHasItsOwnSlot) {
  const Tensor tensor = Sequence({2});
  const Object first = NewToken();
  const Object second = NewToken();
  SetAttachment(tensor.get(), first.get(), kr_int(1));
  SetAttachment(tensor.get(), second.get(), kr_int(2));
  SetAttachment(tensor->storage, first.get(), kr_int(3));
  SetAttachment(tensor.get(), first.get(), kr_int(4));
  EXPECT_EQ(GetAttachment(tensor.get(), first.get())->as.i, 4);
  EXPECT_EQ(GetAttachment(tensor.get(), second.get())->as.i, 2);
  EXPECT_EQ(GetAttachment(tensor->storage, first.get())->as.i, 3);
  SetAttachment(tensor.get(), first.get(), kr_none());
  EXPECT_EQ(GetAttachment(tensor.get(), first.get())->tag, KR_NONE);
  ErrorOf(KR_ERROR_TYPE, [&] { SetAttachment(first.get(), second.get(), kr_int(1)); });
}

TEST(Attachments, DieWithTheirTargetOrAfterTheirOwner) {
  int deaths = 0;
  Tensor tensor = Sequence({2});
  const Object owner = NewToken();
  SetAttachment(tensor.get(), NewToken().get(), Borrow(MakeObject<Link>(nullptr, &deaths)));
  SetAttachment(tensor.get(), owner.get(), Borrow(MakeObject<Link>(nullptr, &deaths)));
  EXPECT_EQ(deaths, 1);

  std::vector<std::string> held;
  tensor->object.type->visit(
      &tensor->object,
      [](KrObject* object, void* names) {
        static_cast<std::vector<std::string>*>(names)->emplace_back(object->type->name);
      },
      &held);
  EXPECT_THAT(held, testing::ElementsAre("storage", "link"));
  tensor = nullptr;
  EXPECT_EQ(deaths, 2);
}

TEST(Attachments, ThreadsShareOneTensor) {
  const Tensor tensor = Sequence({2});
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const Object owner = NewToken();
      for (int i = 0; i < 2000; ++i) {
        SetAttachment(tensor.get(), owner.get(), kr_int(i));
        ASSERT_EQ(GetAttachment(tensor.get(), owner.get())->as.i, i);
      }
    });
  }
}

}  // namespace
}  // namespace keyrail::test
