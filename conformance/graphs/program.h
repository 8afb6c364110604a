// A short program of calls, from which the kit traces a graph on any device.
#pragma once

#include <functional>
#include <vector>

#include "conformance/samples/drawing/random.h"
#include "keyrail/sdk/call.h"

namespace keyrail::conformance {

using Tensors = std::vector<Tensor>;

// The tensors in it are examples on the host. Each is only a name for a value, and gives its
// layout.
struct Program {
  enum Role {
    kActivation,      // Each run passes a new one, and may write to it.
    kDeclaredWeight,  // An input that is declared to be a weight.
    kCapturedWeight,  // The graph holds it.
  };
  struct Input {
    Tensor example;
    Role role;
    samples::Spread spread;
    double scale;
  };
  struct Call {
    const KrOp* op;
    Value args;
    Tensor result;
    // False for a view, and for a call that is exact and is given only exact values. Only those may
    // jump, as a comparison does, so a little rounding never changes a result by much.
    bool rounds;
  };

  std::vector<Input> inputs;
  std::vector<Call> calls;
  Tensors outputs;
};

// A tensor on the host with the example's layout, on a storage that is all random numbers.
Tensor DrawInput(const Program::Input& input, uint64_t seed);

// All of a tensor's storage, in one dimension.
Tensor WholeStorageOf(const Tensor& tensor);

// The same view of a copy of its storage.
Tensor CopyOn(const KrDevice* device, const Tensor& tensor);

// Makes the call on `args`, which stand for its own.
Tensor Perform(const Program::Call& call, const KrValue& args);

// Gives the outputs.
Tensors Replay(
    const Program& program, const Tensors& inputs,
    const std::function<Tensor(const Program::Call&, const KrValue&)>& perform = Perform);

}  // namespace keyrail::conformance
