// One layer of an optimized float32 graph: a head, such as a product or a convolution, with its
// epilogue. Layers work on images whose channels lie side by side.
#pragma once

#include <array>
#include <map>

#include "libs/fusion/epilogue.h"
#include "libs/loops/tiles/tiles.h"
#include "libs/strided/window.h"
#include "plugins/cpu/common/staging.h"

namespace keyrail::cpu::network {

using fusion::Epilogue;
using fusion::GraphView;
using fusion::kNoValue;
using strided::Span;
using strided::Window;
using tiles::kFewestCols;
using tiles::kStrip;

inline constexpr KrDType kFloat = KR_DTYPE_FLOAT32;
inline constexpr int64_t kFloatBytes = sizeof(float);

struct Layer {
  // kMap has no head of its own: its epilogue starts from an image that another layer made.
  enum class Kind : uint8_t { kProduct, kConvolution, kDepthwise, kMaxPool, kMeanPool, kMap };

  Kind kind;
  int32_t input;
  int32_t weight = kNoValue;
  int32_t bias = kNoValue;
  bool has_inputs_first = false;  // Of a product's weight, as for `matmul`.
  Window rows = {1, 1, 1, 0, 0};
  Window cols = {1, 1, 1, 0, 0};
  int64_t groups = 1;
  int64_t width = 1;           // Of the result.
  std::vector<int32_t> nodes;  // All of them, in order.
  fusion::Head head;
  Epilogue epilogue;

  const fusion::Grid& grid() const { return head.arrangement.grid; }
};

// The layers of a graph, in the order of their heads. They share no node.
std::vector<Layer> FindLayers(GraphView graph);

// The stride from one row of a product's left operand to the next, if they are dense and even.
std::optional<int64_t> RowStrideOf(const KrLayout& left);

bool SuitsWinograd(const Layer& layer, int64_t inputs);

// How the values really lie, given that some images are kept with their channels last.
class Layouts {
 public:
  explicit Layouts(GraphView graph) : graph_(graph) {}

  GraphView graph() const { return graph_; }
  void KeepChannelsLast(int32_t value) {
    const KrSize* shape = graph_.ValueAt(value).layout.shape;
    kept_[value] = {shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]};
  }
  void Forget(int32_t value) { kept_.erase(value); }

  bool IsKept(int64_t value) const { return kept_.contains(static_cast<int32_t>(value)); }
  KrLayout Of(int64_t value) const {
    KrLayout layout = graph_.ValueAt(value).layout;
    const auto kept = kept_.find(static_cast<int32_t>(value));
    if (kept != kept_.end()) layout.strides = kept->second.data();
    return layout;
  }

 private:
  GraphView graph_;
  std::map<int32_t, std::array<KrSize, 4>> kept_;
};

inline Matrix FloatMatrix(const float* first, int64_t rows, int64_t cols, int64_t row_stride,
                          int64_t col_stride = 1) {
  return {reinterpret_cast<std::byte*>(const_cast<float*>(first)),
          kFloat,
          rows,
          cols,
          row_stride * kFloatBytes,
          col_stride * kFloatBytes};
}

inline tiles::Rows RowsOf(const Matrix& matrix) {
  return {matrix.At<float>(0), matrix.row_stride / kFloatBytes, matrix.rows};
}

inline float* NewFloats(int64_t count, Scratch& scratch) {
  return reinterpret_cast<float*>(scratch.Get(count * kFloatBytes));
}

// For what grows with the tensors, and so has to be counted and cached by the allocator.
inline float* NewFloats(int64_t count, Storage& storage) {
  Check(api->storage_new(api->device_host(), count * kFloatBytes, 0, storage.Out()));
  return static_cast<float*>(storage->data);
}

}  // namespace keyrail::cpu::network
