// Launches the kernel `Rows` over operands of any layout: once, or for each pass if rows are split.
#pragma once

#include "plugins/codegen/reduce/row_program.h"

namespace keyrail::codegen {

// N is the most operands that it can have.
template <int N>
class RowLaunch {
 public:
  // An operand that is absent has no place and no dtype.
  void AddOperand(Place place, KrDType dtype, bool is_per_row = false) {
    places_[count_] = place;
    dtypes_[count_] = dtype;
    is_per_row_[count_++] = is_per_row;
  }
  // From the outermost. Strides are in bytes, in the order of the operands.
  void AddRowAxis(const strided::Axis<N>& axis) { rows_.Push(axis); }
  void AddColumnAxis(const strided::Axis<N>& axis) { columns_.Push(axis); }

  // Whether a specialized launch has room for its parameters.
  bool Fits(size_t numbers) {
    constexpr size_t kOwnWords = 10;
    Coalesce();
    const size_t loops = (std::max(rows_.rank(), 1) + std::max(columns_.rank(), 1)) * (2 + count_);
    return std::max(rows_.rank(), columns_.rank()) <= kMaxRank &&
           kOwnWords + 2 * count_ + loops + numbers <= kMostLaunchWords;
  }

  // `work` is as for a Launch.
  void Run(const Queue& queue, const RowOrder& order, const RowText& text,
           std::span<const int64_t> settings, std::span<const int64_t> numbers, int64_t work) {
    Coalesce();
    for (int k = 0; k < count_; ++k) queue.Require(static_cast<KrDType>(dtypes_[k]));
    const Dialect& dialect = queue.dialect();
    const RowForm& form = order.form;
    const int64_t line = form.is_across ? LineOf(rows_).size : 1;
    const int64_t tasks = rows_.count() / line * CeilDiv(line, form.run);
    const int64_t turns =
        dialect.is_serial() ? SerialTurns(dialect, order, tasks) : dialect.threads / order.lanes;
    const int64_t shares =
        order.splits > 1 ? tasks * order.splits * (form.is_across ? form.run : 1) : 0;
    const Tensor partials =
        shares > 0 ? queue.Scratch(KR_DTYPE_UINT8, 2 * text.folds * shares * kPartialBytes)
                   : Tensor();
    const std::array<int64_t, N> accesses = AccessesOf(dialect, form);

    const auto launch = [&](int phase, int64_t spread) {
      Launch(queue, "Rows", {}, work)
          .Define(text.definitions)
          .Number("tasks", tasks)
          .Number("length", columns_.count())
          .Number("lanes", order.lanes)
          .Number("splits", order.splits)
          .Number("share", order.share)
          .Number("phase", phase)
          .Number("spread", spread)
          .Number("turns", turns)
          .Buffers("operands", std::span(places_).first(count_))
          .Loops("rows", rows_, count_)
          .Loops("columns", columns_, count_)
          .Hints("dtypes", std::span(dtypes_).first(count_))
          .Hints("accesses", std::span(accesses).first(queue.Specializes(work) ? count_ : 0))
          .Hints("settings", settings)
          .Numbers("numbers", numbers)
          .Buffer("partials", partials)
          .Shared("shared", dialect.threads * kTeamBytesPerThread)
          .Run(CeilDiv(tasks, turns) * spread);
    };
    if (order.splits == 1) return launch(kEveryPass, 1);
    for (int pass = 0; pass < text.folding_passes; ++pass) launch(pass, order.splits);
    launch(text.folding_passes, text.has_final_pass ? order.splits : 1);
  }

 private:
  static strided::Axis<N> LineOf(const Nest<N>& nest) {
    return nest.rank() > 0 ? nest[nest.rank() - 1] : strided::Axis<N>{1, {}};
  }

  void Coalesce() {
    rows_.Coalesce();
    columns_.Coalesce();
  }

  // A thread of a CPU takes enough elements to repay starting it.
  int64_t SerialTurns(const Dialect& dialect, const RowOrder& order, int64_t tasks) const {
    constexpr int64_t kLeastShare = 1 << 13;
    if (order.splits > 1) return 1;
    return std::max(CeilDiv(kLeastShare, rows_.count() * columns_.count() / tasks),
                    CeilDiv(tasks, 4 * dialect.units));
  }

  // Whether each of the operand's runs is whole, and its packs are aligned.
  bool IsInWholePacks(int k, const RowForm& form) const {
    const Nest<N>& lines = form.is_across ? rows_ : columns_;
    const Nest<N>& others = form.is_across ? columns_ : rows_;
    uint64_t misfit = places_[k].alignment_bits;
    for (int i = 0; i < lines.rank() - 1; ++i) misfit |= lines[i].strides[k];
    for (int i = 0; i < others.rank(); ++i) misfit |= others[i].strides[k];
    const int64_t pack_bytes = std::min<int64_t>(kPackBytes, form.run * ItemSizeOf(k));
    return LineOf(lines).size % form.run == 0 && misfit % pack_bytes == 0;
  }

  int64_t ItemSizeOf(int k) const { return ItemSize(static_cast<KrDType>(dtypes_[k])); }

  std::array<int64_t, N> AccessesOf(const Dialect& dialect, const RowForm& form) const {
    const strided::Axis<N> line = LineOf(form.is_across ? rows_ : columns_);
    const bool scatters =
        !dialect.is_serial() && !form.is_across && columns_.rank() > 1 && line.size % form.run != 0;
    std::array<int64_t, N> accesses = {};
    bool is_ragged = false;
    for (int k = 0; k < count_; ++k) {
      if (is_per_row_[k] || dtypes_[k] == KR_DTYPE_NONE) {
        accesses[k] = kFixedRun;
      } else if (scatters) {
        accesses[k] = kScatteredRun;
      } else if (line.strides[k] == ItemSizeOf(k) || line.size == 1) {
        accesses[k] = kDenseRun;
        is_ragged |= !dialect.is_serial() && !IsInWholePacks(k, form);
      } else {
        accesses[k] = line.strides[k] == 0 ? kFixedRun : kStridedRun;
      }
    }
    // One ragged operand makes all so, since the last pass may shift its runs to suit that one.
    for (int k = 0; is_ragged && k < count_; ++k) {
      if (accesses[k] != kDenseRun) continue;
      accesses[k] = form.run * ItemSizeOf(k) >= kPackBytes ? kRaggedRun : kStridedRun;
    }
    return accesses;
  }

  Nest<N> rows_;
  Nest<N> columns_;
  std::array<Place, N> places_;
  std::array<int64_t, N> dtypes_ = {};
  std::array<bool, N> is_per_row_ = {};
  int count_ = 0;
};

}  // namespace keyrail::codegen
