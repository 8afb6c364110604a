// A group of maps and joins, as one launch of several *pieces*. A piece is a box of positions in
// which no join changes its operand, so that it is a plain `Map`. Results of another shape have
// pieces of their own.
#include <bit>
#include <deque>

#include "plugins/codegen/fusion/fused_kernel.h"
#include "plugins/codegen/pointwise/map.h"

namespace keyrail::codegen {
namespace {

constexpr const char* kLoopsNames[] = {"loops0", "loops1", "loops2", "loops3",
                                       "loops4", "loops5", "loops6", "loops7"};
constexpr size_t kMostPieces = std::size(kLoopsNames);
// The template argument has a digit in this base for each piece: the logarithm of its pack.
constexpr int kPackRadix = 8;
// A piece's first group, its count and its share.
constexpr size_t kExtentWords = 3;

class FusedMap final : public FusedKernel {
 public:
  bool Plan(const fusion::Group& group, const NodeMethods& methods) {
    std::vector<fusion::AxisSet> shapes;
    for (const fusion::Stage& stage : group.stages) {
      if (!stage.is_stored || std::ranges::count(shapes, stage.result_axes) > 0) continue;
      shapes.push_back(stage.result_axes);
      if (!AddPieces(group, methods, stage.result_axes, LoopBox(group, stage.result_axes))) {
        return false;
      }
    }
    return !pieces_.empty();
  }

  bool MayRunInPlace(const fusion::Group& group) const override {
    return MayOverwriteInputs(group, sites_);
  }

  void Print() override {
    std::string computes;
    std::string parameters;
    std::string calls;
    size_t operands = 0;
    int place = 1;
    for (size_t p = 0; p < pieces_.size(); ++p, place *= kPackRadix) {
      const Expressions terms = std::move(pieces_[p].terms);
      const auto& [sites, results] = sites_[p];
      bool is_narrow = true;
      computes += Concat("  if constexpr (kFormula == ", p, ") {\n", terms.Statements());
      for (int k = 0; k < results; ++k) {
        const int term = pieces_[p].results[k];
        computes += Concat("  out[", k, "] = Encode<", TypeName(terms[term].type), ">(",
                           Expressions::NameOf(term), ", ", int{sites[k].dtype}, ");\n");
        is_narrow &= ItemSize(sites[k].dtype) <= 4;
      }
      computes += "  }\n";
      parameters += Concat(", Loops ", kLoopsNames[p]);
      calls += Concat("  constexpr int kPack", p, " = 1 << (kPacks / ", place, " % ", kPackRadix,
                      ");\n");
      if (p + 1 < pieces_.size())
        calls += Concat("  if (group < extents[", (p + 1) * kExtentWords, "])");
      calls += Concat("  {\n    MapPiece<", is_narrow ? "uint32_t" : "uint64_t", ", ", p, ", ",
                      results, ", ", sites.size() - results, ", kPack", p, ">(group, extents + ",
                      p * kExtentWords, ", operands + ", operands, ", ", kLoopsNames[p],
                      ", sizes + ", operands, ", accesses + ", operands, ", numbers + ",
                      numbers_.size(), ");\n    return;\n  }\n");
      operands += sites.size();
      numbers_.insert(numbers_.end(), terms.numbers().begin(), terms.numbers().end());
    }
    definitions_ = Concat(kComputeHeading, computes, "}\ntemplate <int kPacks>\n",
                          "void FusedMap(int64_t group, const int64_t* extents, ",
                          "global char* const* operands, const int64_t* sizes, ",
                          "const int64_t* accesses, const int64_t* numbers", parameters, ") {\n",
                          calls, "}\n");
  }

  void Run(const Queue& queue, KrTensor* const* tensors) const override {
    const auto maps = std::make_unique_for_overwrite<Map<kMostSites>[]>(pieces_.size());
    const Nest<kMostSites>* nests[kMostPieces] = {};
    absl::InlinedVector<Place, kMostSites> places;
    absl::InlinedVector<int64_t, kMostSites> sizes;
    absl::InlinedVector<int64_t, kMostSites> accesses;
    absl::InlinedVector<int64_t, kMostPieces * kExtentWords> extents;
    int64_t groups = 0;
    int packs = 0;
    int place = 1;
    for (size_t p = 0; p < pieces_.size(); ++p, place *= kPackRadix) {
      const std::vector<LoopSite>& sites = sites_[p].all;
      for (const LoopSite& site : sites) {
        maps[p].AddOperand(places.emplace_back(site.PlaceIn(tensors)),
                           sizes.emplace_back(ItemSize(site.dtype)));
      }
      for (const strided::Axis<kMostSites>& axis : pieces_[p].axes) maps[p].AddAxis(axis);
      nests[p] = &maps[p].Arrange();
      const auto plan = maps[p].PlanFor(queue, kLargeWork);
      for (const int64_t access : std::span(plan.accesses).first(sites.size())) {
        // A staged loop gains nothing by knowing that, so one kernel serves.
        accesses.push_back(access == kInPlaceAccess ? int64_t{kDenseAccess} : access);
      }
      packs += place * std::countr_zero(static_cast<uint64_t>(plan.pack));
      extents.insert(extents.end(), {groups, nests[p]->count(), plan.share});
      groups += CeilDiv(nests[p]->count(), plan.share * queue.dialect().threads);
    }
    Launch launch(queue, "FusedMap", {packs}, kLargeWork);
    launch.Define(definitions_)
        .Numbers("extents", extents)
        .Buffers("operands", places)
        .Hints("sizes", sizes)
        .Hints("accesses", accesses)
        .Numbers("numbers", numbers_);
    for (size_t p = 0; p < pieces_.size(); ++p) {
      launch.Loops(kLoopsNames[p], *nests[p], static_cast<int>(sites_[p].all.size()));
    }
    launch.Run(groups);
  }

 private:
  struct Piece {
    Expressions terms;  // Until they are printed.
    std::vector<int> results;
    std::vector<strided::Axis<kMostSites>> axes;
  };

  // Covers the box, for the results that have those axes.
  bool AddPieces(const fusion::Group& group, const NodeMethods& methods, fusion::AxisSet shape,
                 const LoopBox& whole) {
    std::deque<LoopBox> boxes = {whole};
    while (!boxes.empty()) {
      if (pieces_.size() + boxes.size() > kMostPieces) return false;
      Piece piece;
      const auto read = [&](int index, const LoopSite& site) {
        return piece.terms.Given(ComputeType(site.dtype),
                                 Concat("Decode<@>(in[", index - ResultCount(group, shape), "], ",
                                        int{site.dtype}, ")"));
      };
      StageTerms stages(group, methods, boxes.front(), piece.terms, read);
      stages.AddResults({&shape, 1});
      if (const std::optional<StageTerms::Cut> cut = stages.cut()) {
        LoopBox before = boxes.front();
        before.sizes[cut->axis] = cut->count;
        boxes.front().begins[cut->axis] += cut->count;
        boxes.front().sizes[cut->axis] -= cut->count;
        boxes.push_front(std::move(before));
        continue;
      }
      if (stages.has_failed() || !AddLoops(piece, boxes.front(), stages.sites())) return false;
      piece.results = stages.results();
      sites_.push_back({std::move(stages.sites()), static_cast<int>(piece.results.size())});
      pieces_.push_back(std::move(piece));
      boxes.pop_front();
    }
    return true;
  }

  static int64_t ResultCount(const fusion::Group& group, fusion::AxisSet shape) {
    return std::ranges::count_if(group.stages, [&](const fusion::Stage& stage) {
      return stage.is_stored && stage.result_axes == shape;
    });
  }

  // False if the launch has no room for them.
  bool AddLoops(Piece& piece, const LoopBox& box, std::span<const LoopSite> sites) {
    Map<kMostSites> map;
    for (int axis = 0; axis < std::ssize(box.sizes); ++axis) map.AddAxis(box.AxisOver(sites, axis));
    const Nest<kMostSites>& nest = map.Arrange();
    for (int i = 0; i < nest.rank(); ++i) piece.axes.push_back(nest[i]);
    words_ += kExtentWords + 2 * sites.size() + std::max(nest.rank(), 1) * (2 + sites.size()) +
              piece.terms.numbers().size();
    return nest.rank() <= kMaxRank && words_ <= kMostLaunchWords;
  }

  std::vector<Piece> pieces_;
  std::vector<LoopSites> sites_;  // By piece.
  size_t words_ = 0;
  std::vector<int64_t> numbers_;
  std::string definitions_;
};

}  // namespace

std::unique_ptr<FusedKernel> PlanFusedMap(const fusion::Group& group, const NodeMethods& methods) {
  auto kernel = std::make_unique<FusedMap>();
  return kernel->Plan(group, methods) ? std::move(kernel) : nullptr;
}

}  // namespace keyrail::codegen
