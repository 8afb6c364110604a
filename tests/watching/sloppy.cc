// The synchronous device "sloppy", with faults that few calls show. Its product leaves out a term
// at a depth of 1,536, its `negative` is wrong in place, and its compiler swaps `subtract`'s
// operands.
#include <array>
#include <cstring>

#include "keyrail/compile.h"
#include "keyrail/sdk/plugin.h"

namespace keyrail {
namespace {

// It has a quote, a backslash, control characters, invalid UTF-8 and valid UTF-8.
constexpr char kPartName[] = "swap \"\\\n\x1b[2J\xff\xc3\xa9";

// At every other depth it is right, but adds one term after another, unlike the CPU.
void Matmul(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  const KrTensor* a = args[0].as.tensor;
  const KrTensor* b = args[1].as.tensor;
  if (RankOf(a) != 2 || RankOf(b) != 2) Fail(KR_ERROR_DECLINED, "sloppy only takes matrices");
  const int64_t depth = a->dl.shape[1];
  const int64_t width = b->dl.shape[1];
  for (int64_t i = 0; i < results[0].as.tensor->numel; ++i) {
    float sum = 0;
    for (int64_t k = depth == 1536 ? 1 : 0; k < depth; ++k) {
      sum += DataOf<float>(a)[i / width * depth + k] * DataOf<float>(b)[k * width + i % width];
    }
    DataOf<float>(results[0].as.tensor)[i] = sum;
  }
}

void Negative(KrCall& /*call*/, const KrValue* args, KrValue* results) {
  auto* y = DataOf<float>(results[0].as.tensor);
  for (int64_t i = 0; i < results[0].as.tensor->numel; ++i) {
    y[i] = 0;
    y[i] -= DataOf<float>(args[0].as.tensor)[i];
  }
}

using Operands = std::array<int64_t, 3>;  // The numbers of x1, x2 and the result.

KrError* Subtract(const KrPartCall* call) {
  const auto [first, second, result] = *static_cast<const Operands*>(call->data);
  const auto floats = [&](int64_t number) { return DataOf<float>(call->tensors[number]); };
  for (int64_t i = 0; i < call->tensors[result]->numel; ++i) {
    floats(result)[i] = floats(second)[i] - floats(first)[i];
  }
  return nullptr;
}

// The tests subtract only row-major float32 tensors of one shape.
KrError* Compile(const KrDevice* /*device*/, KrCompilation* graph) {
  return Protect([&] {
    for (int32_t index = 0; index < graph->num_nodes; ++index) {
      KrGraphNode node = {.size = sizeof(node)};
      Check(graph->node(graph, index, &node));
      if (node.args == nullptr || node.op != "subtract"_op.get()) continue;
      const KrPartDef part = {
          .size = sizeof(part),
          .name = kPartName,
          .nodes = &index,
          .num_nodes = 1,
          .flags = KR_PART_IN_PLACE,
          .run = Subtract,
          .data = new Operands{node.args[0].as.i, node.args[1].as.i, node.results[0].as.i},
          .destroy = [](void* data) { delete static_cast<Operands*>(data); }};
      Check(graph->take(graph, &part));
    }
  });
}

char* Address(const KrLocation* place) { return static_cast<char*>(place->handle) + place->offset; }

}  // namespace
}  // namespace keyrail

KEYRAIL_PLUGIN("sloppy", registrar) {
  using namespace keyrail;
  KrDeviceDef def = {.name = "sloppy", .compile = Compile};
  def.allocate = [](const KrDevice*, uint64_t nbytes, void** handle) {
    return Protect([&] { *handle = operator new(nbytes); });
  };
  def.free = [](const KrDevice*, void* handle, uint64_t) { operator delete(handle); };
  def.copy = [](const KrLocation* to, const KrLocation* from, uint64_t nbytes, void*) {
    return Protect([&] { std::memcpy(Address(to), Address(from), nbytes); });
  };
  registrar.Device(def);
  registrar.DeviceKernel("matmul", "sloppy", 2, kKernel<Matmul>, KR_KERNEL_CONTIGUOUS,
                         KR_DTYPE_BIT(KR_DTYPE_FLOAT32));
  registrar.DeviceKernel("negative", "sloppy", 1, kKernel<Negative>,
                         KR_KERNEL_CONTIGUOUS | KR_KERNEL_IN_PLACE, KR_DTYPE_BIT(KR_DTYPE_FLOAT32));
}
