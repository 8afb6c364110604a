#include "plugins/codegen/fusion/stage_terms.h"

#include "libs/fusion/in_place.h"

namespace keyrail::codegen {
namespace {

// Slices of slices would otherwise multiply the work without bound.
constexpr size_t kMostStageVisits = 160;

}  // namespace

LoopBox::LoopBox(const fusion::Group& group, fusion::AxisSet axes)
    : begins(group.num_axes()), sizes(group.sizes) {
  for (int axis = 0; axis < group.num_axes(); ++axis) {
    if (!fusion::Has(axes, axis)) sizes[axis] = 1;
  }
}

strided::Axis<kMostSites> LoopBox::AxisOver(std::span<const LoopSite> sites, int axis) const {
  strided::Axis<kMostSites> loop = {sizes[axis], {}};
  for (size_t k = 0; k < sites.size(); ++k) {
    loop.strides[k] = sites[k].strides[axis] * ItemSize(sites[k].dtype);
  }
  return loop;
}

StageTerms::StageTerms(const fusion::Group& group, const NodeMethods& methods, const LoopBox& box,
                       Expressions& terms, Read read, AddRow add_row)
    : group_(group),
      methods_(methods),
      box_(box),
      terms_(terms),
      read_(std::move(read)),
      add_row_(std::move(add_row)) {
  for (int axis = 0; axis < group.num_axes(); ++axis) {
    whole_box_.push_back(box.sizes[axis] > 1 ? Index{axis, box.begins[axis], 1}
                                             : Index{.start = box.begins[axis]});
  }
}

void StageTerms::AddResults(std::span<const fusion::AxisSet> result_axes) {
  std::vector<int> stored;
  for (int index = 0; index < std::ssize(group_.stages); ++index) {
    const fusion::Stage& stage = group_.stages[index];
    if (!stage.is_stored || std::ranges::count(result_axes, stage.result_axes) == 0) continue;
    stored.push_back(index);
    sites_.push_back(SiteAt(stage.operation->result, stage.operation->layout.dtype, stage.strides,
                            0, whole_box_));
  }
  for (const int index : stored) results_.push_back(TermAt(index, whole_box_));
  has_failed_ |= sites_.size() > kMostSites;
}

int StageTerms::GiveUp() {
  has_failed_ = true;
  return terms_.Given({KR_DTYPE_INT32}, "0");
}

int StageTerms::TermAt(int index, Position position) {
  if (has_failed_ || known_.size() > kMostStageVisits) return GiveUp();
  const fusion::Stage& stage = group_.stages[index];
  for (int axis = 0; axis < group_.num_axes(); ++axis) {
    if (!fusion::Has(stage.result_axes, axis)) position[axis] = {};
  }
  std::pair key(index, std::move(position));
  if (const auto found = known_.find(key); found != known_.end()) return found->second;
  const int term = Compute(stage, key.second);
  known_.emplace(std::move(key), term);
  return term;
}

int StageTerms::Compute(const fusion::Stage& stage, const Position& position) {
  const auto& method = methods_.at(stage.operation->node);
  if (std::holds_alternative<JoinNode>(method)) return JoinAt(stage, position);
  const RowNode* row = std::get_if<RowNode>(&method);
  // A team knows the folds of its own rows alone.
  for (int axis = 0; row != nullptr && axis < group_.num_axes(); ++axis) {
    if (fusion::Has(stage.result_axes, axis) && position[axis] != whole_box_[axis]) return GiveUp();
  }
  absl::InlinedVector<int, 5> tensors;
  for (const fusion::Access& access : stage.operands) {
    tensors.push_back(OperandAt(access, row != nullptr ? whole_box_ : position));
  }
  for (const fusion::Argument& vector : stage.operation->parameters) {
    std::vector<int64_t> strides = stage.parameter_strides;
    for (int64_t& stride : strides) stride *= vector.layout.strides[0];
    tensors.push_back(ReadSite(SiteAt(vector.value, vector.layout.dtype, strides, 0, position)));
  }
  if (row == nullptr) return std::get<MapNode>(method).AddTo(terms_, tensors);
  return terms_.Rounded(add_row_(*row, tensors), stage.operation->layout.dtype);
}

int StageTerms::OperandAt(const fusion::Access& access, const Position& position) {
  if (access.source == fusion::kNoStage) {
    return ReadSite(SiteAt(access.value, access.dtype, access.strides, access.offset, position));
  }
  Position there = position;
  for (const fusion::Access::Slice& slice : access.slices) {
    const Index own = slice.axis != fusion::kNoAxis ? position[slice.axis] : Index{};
    there[slice.source_axis] = {own.axis, slice.start + own.start * slice.step,
                                own.step * slice.step};
  }
  return TermAt(access.source, std::move(there));
}

int StageTerms::JoinAt(const fusion::Stage& stage, const Position& position) {
  const Index index = position[stage.along[0]];
  const auto access = std::ranges::find_if(stage.operands, [&](const fusion::Access& operand) {
    return operand.begin <= index.start && index.start < operand.end;
  });
  if (access == stage.operands.end()) return GiveUp();
  if (index.axis != fusion::kNoAxis) {
    const int64_t room =
        index.step > 0 ? access->end - index.start : index.start - access->begin + 1;
    const int64_t count = CeilDiv(room, std::abs(index.step));
    if (count < box_.sizes[index.axis]) {
      if (!cut_) cut_ = {index.axis, count};
      return GiveUp();
    }
  }
  const int term = OperandAt(*access, position);
  const KrDType dtype = stage.operation->layout.dtype;
  return access->dtype == dtype ? term : terms_.Rounded(term, dtype);
}

int StageTerms::ReadSite(LoopSite site) {
  const auto index = static_cast<int>(std::ranges::find(sites_, site) - sites_.begin());
  if (index == std::ssize(sites_)) sites_.push_back(std::move(site));
  return read_(index, sites_[index]);
}

LoopSite StageTerms::SiteAt(int32_t value, KrDType dtype, std::span<const int64_t> strides,
                            int64_t offset, const Position& position) const {
  LoopSite site = {value, dtype, offset, std::vector<int64_t>(group_.num_axes())};
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    const Index& index = position[axis];
    site.offset += index.start * strides[axis];
    if (index.axis != fusion::kNoAxis) site.strides[index.axis] += index.step * strides[axis];
  }
  return site;
}

bool MayOverwriteInputs(const fusion::Group& group, std::span<const LoopSites> loops) {
  const auto is_read_where_written = [&](int32_t input, int32_t result) {
    return std::ranges::all_of(loops, [&](const LoopSites& loop) {
      const std::span<const LoopSite> writes = std::span(loop.all).first(loop.results);
      const auto written = std::ranges::find(writes, result, &LoopSite::value);
      return std::ranges::all_of(
          std::span(loop.all).subspan(loop.results), [&](const LoopSite& site) {
            return site.value != input || (written != writes.end() && site.LiesAs(*written));
          });
    });
  };
  for (const fusion::Stage& writer : group.stages) {
    const fusion::Operation& result = *writer.operation;
    const auto is_safe = [&](const fusion::Argument& input) {
      return !fusion::LieAlike(input.layout, result.layout) ||
             is_read_where_written(input.value, result.result);
    };
    for (const fusion::Stage& reader : group.stages) {
      if (writer.is_stored && !(std::ranges::all_of(reader.operation->operands, is_safe) &&
                                std::ranges::all_of(reader.operation->parameters, is_safe))) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace keyrail::codegen
