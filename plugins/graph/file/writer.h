// Turns a graph into the bytes of a file.
#pragma once

#include <string_view>
#include <vector>

#include "libs/hash_table/hash_table.h"
#include "plugins/graph/file/coding.h"
#include "plugins/graph/file/format.h"
#include "plugins/graph/ir/graph.h"
#include "plugins/graph/passes/blocks.h"

namespace keyrail::graph {

class GraphWriter {
 public:
  // Fails if the graph holds something that a file cannot. The graph has to outlive the writer.
  // `interface` is stored as it is, for the language that calls the graph.
  GraphWriter(const Graph& graph, std::string_view interface);

  uint64_t file_bytes() const;
  void Write(WriteBytes write) const;

 private:
  // Numbers things in the order in which they are first met.
  template <typename T>
  struct Table {
    size_t IndexOf(const T* item) {
      const auto [entry, added] = indices.try_emplace(item, items.size());
      if (added) items.push_back(item);
      return entry->second;
    }

    std::vector<const T*> items;
    HashMap<const T*, size_t> indices;
  };
  enum class Place : uint8_t { kArgument, kResult };

  void PutTerm(Encoder& out, const KrValue& term, Place place = Place::kArgument, int depth = 0);
  void PutTerms(Encoder& out, std::span<const KrValue> terms);
  void PutLayout(Encoder& out, const KrLayout& layout);
  void PutNewValue(Encoder& out, ValueId id);
  void PutSymbols(Encoder& out);
  void PutSources(Encoder& out);
  void PutNodes(Encoder& out);
  void PutPremises(Encoder& out);
  void PutOperators(Encoder& out);
  void PutConstants(Encoder& out);

  const Graph& graph_;
  std::vector<ValueId> numbers_;  // Of the values, in the order of their definitions.
  ValueId num_defined_ = 0;
  Table<KrDevice> devices_;
  Table<KrOp> operators_;
  Table<KrTensor> tensors_;
  std::vector<const KrTensor*> on_host_;  // Those that stay there wherever the graph goes.
  Blocks memory_;
  std::vector<Block> blocks_;
  Encoder program_;
};

}  // namespace keyrail::graph
