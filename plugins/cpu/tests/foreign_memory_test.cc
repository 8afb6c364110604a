// Fingerprints of memory, and products of misaligned operands.
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include "plugins/cpu/tests/support.h"

namespace keyrail::cpu {
namespace {

KEYRAIL_KERNEL_SUITE(ForeignMemory);

// An import of the bytes of a row-major tensor, which are copied to an odd address in `memory`.
Tensor OddBytes(const Tensor& x, std::vector<std::byte>& memory) {
  const int64_t nbytes = x->numel * x->itemsize;
  memory.resize(nbytes + 1);
  std::memcpy(&memory[1], kr_tensor_data(x.get()), nbytes);
  Shape shape(x->dl.shape, x->dl.shape + x->dl.ndim);
  shape.push_back(x->itemsize);
  const DLTensor source = {
      &memory[1], {kDLCPU, 0}, x->dl.ndim + 1, ToDLDataType(KR_DTYPE_UINT8), shape.data(), nullptr,
      0};
  Tensor bytes;
  Check(api->dlpack_import(&source, 0, nullptr, nullptr, bytes.Out()));
  return bytes;
}

TEST_P(ForeignMemory, ProductsAtOddAddresses) {
  std::vector<std::byte> memory;
  for (const KrDType dtype : {KR_DTYPE_FLOAT16, KR_DTYPE_BFLOAT16, KR_DTYPE_FLOAT32,
                              KR_DTYPE_FLOAT64, KR_DTYPE_COMPLEX64, KR_DTYPE_INT32}) {
    for (const auto& [rows, depth, cols] :
         {std::array<int64_t, 3>{1, 130, 70}, {3, 9, 2}, {7, 70, 3}, {40, 33, 67}, {5, 8, 1}}) {
      const Tensor a = Op("copy")(Random(dtype, {rows, depth}, 1));
      const Tensor b = Op("copy")(Random(dtype, {depth, cols}, 1));
      const Array expected = Read(Op("matmul")(a, b));
      const auto product = [&](const Tensor& x1, const Tensor& x2) {
        return Op("cpu::matmul_of_bytes")(x1, x2, kr_none(), kr_dtype(dtype));
      };
      const auto by_columns = [&](const Tensor& x) {
        return Op("swapaxes")(OddBytes(Op("copy")(Op("transpose")(x)), memory), 0, 1);
      };
      EXPECT_TRUE(Matches(product(a, OddBytes(b, memory)), expected));
      EXPECT_TRUE(Matches(product(a, by_columns(b)), expected));
      EXPECT_TRUE(Matches(product(OddBytes(a, memory), b), expected));
      EXPECT_TRUE(Matches(product(by_columns(a), b), expected));
    }
  }
}

std::pair<int64_t, int64_t> FingerprintOf(const Tensor& x) {
  const KrValue argument = Borrow(x);
  KrValue halves[2];
  Check(api->call(Op("cpu::fingerprint").get(), &argument, 1, halves));
  return {halves[0].as.i, halves[1].as.i};
}

TEST_P(ForeignMemory, AFingerprintCoversEveryByteAndItsPlace) {
  for (const int64_t size : {1, 15, 16, 4097, 256 * 4096 + 4099}) {
    const Tensor x = Op("zeros")(Borrow({kr_int(size)}), kr_dtype(KR_DTYPE_UINT8));
    std::set<int64_t> places = {0, size / 2, size - 1};
    for (const int64_t place : {8, 16, 4096, 256 * 4096}) places.insert(place % size);
    const auto of_zeros = FingerprintOf(x);
    std::set seen = {of_zeros};
    for (const int64_t place : places) {
      for (const uint8_t bit : {1, 128}) {
        DataOf<uint8_t>(x.get())[place] = bit;
        EXPECT_TRUE(seen.insert(FingerprintOf(x)).second) << size << " " << place;
      }
      DataOf<uint8_t>(x.get())[place] = 0;
    }
    OnAnyThreads([&] {
      EXPECT_EQ(FingerprintOf(x), of_zeros);
      return Tensor::Share(x.get());
    });
  }
}

}  // namespace
}  // namespace keyrail::cpu
