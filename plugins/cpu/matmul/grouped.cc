// The kernel of grouped_matmul: one product for each group, on the operands where they lie.
#include <cstring>
#include <vector>

#include "plugins/cpu/kernels.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/nn/labels.h"

namespace keyrail::cpu {
namespace {

// The whole of a matrix, or the group's own matrix in a stack.
Matrix MatrixOf(const KrTensor* x, int64_t group) {
  return FirstMatrix(x).Shifted(RankOf(x) == 3 ? group * ByteStride(x, 0) : 0);
}

Product GroupsProduct(const KrTensor* out, const KrTensor* x1, const KrTensor* x2, int64_t group,
                      int64_t start, int64_t count) {
  const Matrix c = MatrixOf(out, group);
  const Matrix a = MatrixOf(x1, group);
  const Matrix b = MatrixOf(x2, group);
  if (RankOf(x2) == 3) return {c.Rows(start, count), a.Rows(start, count), b};
  if (RankOf(x1) == 3) return {c.Cols(start, count), a, b.Cols(start, count)};
  return {c, a.Cols(start, count), b.Rows(start, count)};
}

// Many small products are shared out whole. Large ones each take all the threads in turn.
void MultiplyAll(const std::vector<Product>& products) {
  if (products.empty()) return;
  int64_t total = 0;
  int64_t largest = 0;
  for (const Product& product : products) {
    const int64_t work = ProductWork(product.c.rows, product.a.cols, product.c.cols);
    total += work;
    largest = std::max(largest, work);
  }
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) MultiplyBatch(products[i], Nest<3>());
  };
  const int64_t count = std::ssize(products);
  if (largest > total / (int64_t{4} * NumThreads())) return multiply(0, count);
  ParallelFor(count, total / count, multiply);
}

void GroupedMatmul(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* out = results[0].as.tensor;
  const KrTensor* x1 = args[0].as.tensor;
  const KrTensor* x2 = args[1].as.tensor;
  const int64_t size = RankOf(x2) == 3 ? x1->dl.shape[0] : x2->dl.shape[RankOf(x1) == 3 ? 1 : 0];
  const bool has_terms = x1->numel > 0 && x2->numel > 0;
  const Labels ends(args[2].as.tensor);
  std::vector<Product> products;
  int64_t written = 0;
  for (int64_t group = 0; group < ends.size(); ++group) {
    const int64_t start = group == 0 ? 0 : ends[group - 1];
    if (ends[group] < start || ends[group] > size) {
      Fail(KR_ERROR_VALUE, "ends must never fall, nor leave the axis that they divide, but one is ",
           ends[group]);
    }
    if (!has_terms || ends[group] == start) continue;
    products.push_back(GroupsProduct(out, x1, x2, group, start, ends[group] - start));
    written += products.back().c.rows * products.back().c.cols;
  }
  if (written < out->numel) std::memset(kr_tensor_data(out), 0, out->numel * out->itemsize);
  MultiplyAll(products);
}

}  // namespace

void RegisterGroupedProducts(const Registrar& registrar) {
  registrar.DeviceKernel("grouped_matmul", kDevice, 3, kKernel<GroupedMatmul>,
                         KR_KERNEL_RAW_OPERANDS);
}

}  // namespace keyrail::cpu
