// Has a program ask for the elements of its large tensors before it needs them. The processor does
// not foresee them well: it is busy in the cache for much of the time, and one load instruction of
// a chain serves several tensors.
#pragma once

#include "plugins/cpu/fusion/program.h"

namespace keyrail::cpu {

class Prefetcher {
 public:
  explicit Prefetcher(fusion::GraphView graph) : graph_(graph) {}

  void AddTo(Program& program, const fusion::Group& group);

 private:
  double SourceBytes();  // Of the graph's inputs and constants.

  fusion::GraphView graph_;
  std::optional<double> source_bytes_;
};

}  // namespace keyrail::cpu
