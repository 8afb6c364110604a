// A functionalized graph reads a generator's state at its start and writes it back at its end, so
// two runs at once would draw the same numbers. So would two of a graph from a file of format 1,
// which counts each draw after making it. Instead, a run first takes all the draws that it needs in
// one step, and then works on the copy of the state that this gives it.
#pragma once

#include <span>
#include <vector>

#include "plugins/graph/ir/graph.h"

namespace keyrail::graph {

inline bool MayBeGeneratorState(const Source& source, const KrTensor* tensor) {
  return source.written && DTypeOf(tensor) == KR_DTYPE_INT64 && tensor->numel == 2;
}

// A source to which the graph does nothing but write back that it has drawn so often.
struct DrawCount {
  ValueId state;
  int64_t count;
};

std::vector<DrawCount> CountDraws(const Graph& graph);

// Puts the copies in the slots of the states. If the run fails before it writes to one, the
// generator gets its draws back.
class TakenDraws {
 public:
  TakenDraws() = default;
  TakenDraws(const TakenDraws&) = delete;
  TakenDraws& operator=(const TakenDraws&) = delete;
  ~TakenDraws();

  void Take(std::span<const DrawCount> counts, std::span<Tensor> slots);
  void Keep() { taken_.clear(); }

 private:
  struct Taken {
    Tensor state;
    int64_t count;
    Tensor copy;
  };

  std::vector<Taken> taken_;
};

}  // namespace keyrail::graph
