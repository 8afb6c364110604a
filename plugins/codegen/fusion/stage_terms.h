// The stages of a group as terms at one position of a kernel's loops.
//
// No value is kept for another position. A stage that is read through a slice is computed anew
// there, so all that a kernel reads are inputs, each at an offset and with strides: its *sites*.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>
#include <variant>

#include "libs/fusion/group.h"
#include "plugins/codegen/expressions/map_nodes.h"
#include "plugins/codegen/reduce/row_methods.h"

namespace keyrail::codegen {

// The most sites in one loop.
inline constexpr int kMostSites = 24;

struct JoinNode {};

struct RowNode {
  RowMethod method;
  bool has_weight;
  bool has_bias;
};

// By the index of the node.
using NodeMethods = std::unordered_map<int32_t, std::variant<MapNode, JoinNode, RowNode>>;

// Where a loop reads an input or writes a result, in elements from that value's first.
struct LoopSite {
  bool operator==(const LoopSite&) const = default;

  bool LiesAs(const LoopSite& other) const {
    return offset == other.offset && strides == other.strides;
  }
  Place PlaceIn(KrTensor* const* tensors) const {
    return {tensors[value], offset * ItemSize(dtype)};
  }

  int32_t value;
  KrDType dtype;
  int64_t offset;
  std::vector<int64_t> strides;  // For each axis of the group.
};

// The positions that a loop visits along each axis of the group.
struct LoopBox {
  // All along those axes, and the first along the others.
  LoopBox(const fusion::Group& group, fusion::AxisSet axes);

  strided::Axis<kMostSites> AxisOver(std::span<const LoopSite> sites, int axis) const;

  std::vector<int64_t> begins;
  std::vector<int64_t> sizes;
};

class StageTerms {
 public:
  // Gives the term for a site that is read.
  using Read = std::function<int(int index, const LoopSite& site)>;
  // Gives the term of a reduction or a layer, from those of its tensors.
  using AddRow = std::function<int(const RowNode& node, std::span<const int> tensors)>;

  // The box is too large if a join changes from one operand to the next inside it.
  struct Cut {
    int axis;
    int64_t count;  // Of the positions before that.
  };

  StageTerms(const fusion::Group& group, const NodeMethods& methods, const LoopBox& box,
             Expressions& terms, Read read, AddRow add_row = nullptr);

  // Adds the results of the stored stages that have those axes. They are the first sites, and are
  // followed by those that are read. Call it once.
  void AddResults(std::span<const fusion::AxisSet> result_axes);

  // If either of these holds, the terms are useless.
  bool has_failed() const { return has_failed_; }
  const std::optional<Cut>& cut() const { return cut_; }

  const std::vector<int>& results() const { return results_; }
  std::vector<LoopSite>& sites() { return sites_; }

 private:
  // Along one of a stage's axes, the loop's position `i` along `axis` is `start + i * step`.
  struct Index {
    auto operator<=>(const Index&) const = default;

    int axis = fusion::kNoAxis;
    int64_t start = 0;
    int64_t step = 0;
  };
  using Position = std::vector<Index>;

  int TermAt(int index, Position position);
  int Compute(const fusion::Stage& stage, const Position& position);
  int OperandAt(const fusion::Access& access, const Position& position);
  int JoinAt(const fusion::Stage& stage, const Position& position);
  int ReadSite(LoopSite site);
  LoopSite SiteAt(int32_t value, KrDType dtype, std::span<const int64_t> strides, int64_t offset,
                  const Position& position) const;
  int GiveUp();

  const fusion::Group& group_;
  const NodeMethods& methods_;
  const LoopBox& box_;
  Expressions& terms_;
  Read read_;
  AddRow add_row_;
  Position whole_box_;
  std::map<std::pair<int, Position>, int> known_;
  std::vector<LoopSite> sites_;
  std::vector<int> results_;
  std::optional<Cut> cut_;
  bool has_failed_ = false;
};

// The sites of one loop, of which the first `results` are written.
struct LoopSites {
  std::vector<LoopSite> all;
  int results;
};

// Whether each result could lie on any input of its layout: only the loop that writes it reads that
// input, and at the same places.
bool MayOverwriteInputs(const fusion::Group& group, std::span<const LoopSites> loops);

}  // namespace keyrail::codegen
