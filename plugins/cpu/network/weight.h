// A layer's weight as the loops read it: a matrix with a column for each output, and a row for each
// input of each tap in turn. One that lies so already is read in place.
#pragma once

#include <memory>
#include <mutex>

#include "keyrail/sdk/plugin.h"
#include "plugins/cpu/network/layer.h"

namespace keyrail::cpu::network {

// Outputs, inputs, and taps down and across. Strides count elements.
struct WeightLayout {
  static WeightLayout Of(const KrLayout& layout, bool has_inputs_first);

  int64_t outputs() const { return shape[0]; }
  int64_t inputs() const { return shape[1]; }
  int64_t taps() const { return shape[2] * shape[3]; }
  int64_t depth() const { return inputs() * taps(); }

  bool operator==(const WeightLayout&) const = default;

  std::array<int64_t, 4> shape;
  std::array<int64_t, 4> strides;
};

struct SharedPacking;

// Threads may share it.
class Weight {
 public:
  Weight(GraphView graph, const Layer& layer);

  const WeightLayout& layout() const { return layout_; }

  // The matrix with dense rows if the tensor or an earlier run has it so, and otherwise with any
  // strides, if it is a matrix at all. `memory` keeps a copy alive.
  Matrix Find(KrTensor* const* tensors, Storage& memory) const;
  // A copy in `memory` of what Find gave, whose rows suit the caches.
  Matrix Pack(const Matrix& found, Storage& memory) const;
  Matrix FindDense(KrTensor* const* tensors, Storage& memory) const;

 private:
  Storage FindPacked(KrTensor* tensor) const;

  int32_t value_;
  WeightLayout layout_;
  bool is_cacheable_;
  // The layers that have used a packed copy keep it alive.
  mutable std::mutex mutex_;
  mutable std::shared_ptr<SharedPacking> packing_;
};

// The service that tells `optimize` how to lay out frozen weights.
void RegisterWeightStrides(const Registrar& registrar);

}  // namespace keyrail::cpu::network
