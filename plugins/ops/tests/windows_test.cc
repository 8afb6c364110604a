// A program with no Python calls the convolutions, adaptive pooling and interpolation.

#include "core/testing/host.h"

namespace keyrail::test {
namespace {

using testing::ElementsAre;

// 0, 1, 2 and so on.
Tensor Counted(const SizeVector& shape) { return "subtract"_op(Sequence(shape), 1); }
Tensor Ones(const SizeVector& shape) { return "ones"_op(SizeList(shape)); }

TEST(Windows, ConvolutionsOfOneAndThreeAxes) {
  const KrValue before_and_after[] = {kr_int(1), kr_int(0)};
  EXPECT_THAT(Elements("conv1d"_op(Counted({1, 5}), Ones({1, 1, 2}), kr_none(), Borrow({kr_int(2)}),
                                   kr_list(before_and_after, 2))),
              ElementsAre(0, 3, 7));
  EXPECT_THAT(Elements("conv3d"_op(Counted({1, 3, 2, 2}), Ones({1, 1, 2, 2, 2}), Ones({1}))),
              ElementsAre(29, 61));
}

TEST(Windows, TheGradientsOfAConvolution) {
  const KrValue two = kr_int(2);
  EXPECT_THAT(
      Elements("conv_transpose"_op(Counted({1, 3}), Ones({1, 1, 3}), kr_none(), kr_list(&two, 1))),
      ElementsAre(0, 0, 1, 1, 3, 2, 2));
  EXPECT_THAT(Elements("conv_weight_gradient"_op(Counted({1, 7}), Ones({1, 3}),
                                                 SizeList(SizeVector{1, 1, 3}), kr_list(&two, 1))),
              ElementsAre(6, 9, 12));
}

TEST(Windows, AdaptivePooling) {
  const Tensor x = Counted({1, 3, 5});
  const SizeList sizes(SizeVector{1, 2});
  EXPECT_THAT(Elements("adaptive_avg_pool"_op(x, sizes)), ElementsAre(6, 8));
  const Tensor negated = "negative"_op(x);
  const KrValue args[] = {Borrow(negated), sizes};
  Results found(2);
  Check(api->call("adaptive_max_pool"_op.get(), args, 2, found.data()));
  EXPECT_THAT(Elements(found.Take(0).TakeTensor()), ElementsAre(0, -2));
  EXPECT_THAT(Elements(found.Take(1).TakeTensor()), ElementsAre(0, 2));
}

TEST(Windows, Interpolation) {
  const Tensor x = Counted({1, 2});
  const SizeList four(SizeVector{4});
  EXPECT_THAT(Elements("interpolate"_op(x, four)), ElementsAre(0, 0, 1, 1));
  EXPECT_THAT(Elements("interpolate"_op(x, four, "linear")), ElementsAre(0, 0.25, 0.75, 1));
  EXPECT_THAT(Elements("interpolate"_op(x, SizeList(SizeVector{3}), "cubic", true)),
              ElementsAre(0, 0.5, 1));
  EXPECT_THAT(Elements("interpolate_gradient"_op(Counted({1, 4}), SizeList(SizeVector{2}))),
              ElementsAre(1, 5));
}

}  // namespace
}  // namespace keyrail::test
