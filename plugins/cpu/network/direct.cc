// Products and convolutions, strip by strip of their weights.
#include "plugins/cpu/common/workspaces.h"
#include "plugins/cpu/matmul/multiply.h"
#include "plugins/cpu/network/algorithms.h"
#include "plugins/cpu/network/images.h"
#include "plugins/cpu/network/weight.h"

namespace keyrail::cpu::network {
namespace {

constexpr int64_t kChain = 128;
// A strip of this depth stays in the second-level cache while the rows pass by, and the next comes.
constexpr int64_t kDeepPanel = 768;
// Loops that take few columns at once read them too often for that, and need the first level.
constexpr int64_t kShallowPanel = 256;
constexpr int64_t kPanelStride = kStrip + kFewestCols;
// Weights of this size stay in the second-level cache, so rows can be finished one after another.
constexpr int64_t kResidentBytes = 384 << 10;
// So few rows pass over a panel that a copy of it would not pay.
constexpr int64_t kFewRows = 24;
constexpr int64_t kWorstStride =
    8192;  // Rows so far apart push each other out before they are read.
constexpr int64_t kShortTask = 48;
constexpr int64_t kLeastTaskWork = 1 << 20;
constexpr int64_t kTallTask = 258;
// Loops that take few columns at once read a task's rows again for each, from the second level.
constexpr int64_t kTallNarrowTask = 132;

// The terms whose weights go through the cache together. Bits do not depend on where panels end.
struct Panel {
  std::span<const tiles::Terms> terms;
  Span depth;
};

class Direct : public Algorithm {
 public:
  Direct(const Layouts& layouts, const Layer& layer)
      : input_(layer.input),
        rows_(layer.rows),
        cols_(layer.cols),
        groups_(layer.groups),
        width_(layer.width),
        weight_(layouts.graph(), layer),
        has_narrow_loops_(tiles::TileLoopsLike(ActiveLoops()).cols_at_once < kStrip) {
    const KrLayout input = layouts.Of(input_);
    if (layer.kind == Layer::Kind::kProduct) {
      // It is the convolution of one row of pixels with filters of one tap.
      width_ = layer.grid().rows;
      given_ = Images::Dense(1, weight_.layout().inputs(), 1, width_);
      given_.pixel_stride = RowStrideOf(input).value();
    } else {
      given_ = Images::Of(input);
    }
    is_padded_ =
        rows_.before + rows_.after + cols_.before + cols_.after > 0 || !given_.HasChannelsLast();
    ListTerms(is_padded_ ? PaddedLike(given_, rows_, cols_) : given_);
    CutIntoPanels();
  }

  void Run(KrTensor* const* tensors, const BoundTail& tail) const override;

 private:
  class Job;

  // Taps whose inputs follow each other in memory make one run, which is then cut into chains.
  void ListTerms(const Images& images) {
    const int64_t inputs = weight_.layout().inputs();
    std::vector<Span> runs;
    for (int64_t tap = 0; tap < rows_.taps * cols_.taps; ++tap) {
      const int64_t offset = tap / cols_.taps * rows_.dilation * images.row_stride +
                             tap % cols_.taps * cols_.dilation * images.pixel_stride;
      if (runs.empty() || runs.back().end != offset) runs.push_back({offset, offset});
      runs.back().end += inputs;
    }
    const int64_t chain = EvenPart(weight_.layout().depth(), kChain + kChain / 4, kFewestCols);
    int64_t room = chain;
    for (Span run : runs) {
      while (run.size() > 0) {
        const int64_t length = std::min(run.size(), room);
        room -= length;
        terms_.push_back({run.begin, static_cast<int32_t>(length), room == 0});
        run.begin += length;
        if (room == 0) room = chain;
      }
    }
    terms_.back().ends_chain = true;
  }

  void CutIntoPanels() {
    const int64_t depth = weight_.layout().depth();
    const int64_t wanted = EvenPart(depth, has_narrow_loops_ ? kShallowPanel : kDeepPanel + kChain);
    size_t first = 0;
    Span covered = {0, 0};
    for (size_t i = 0; i < terms_.size(); ++i) {
      covered.end += terms_[i].length;
      if (!terms_[i].ends_chain || (covered.size() + kChain / 2 < wanted && covered.end < depth)) {
        continue;
      }
      panels_.push_back({std::span(terms_).subspan(first, i + 1 - first), covered});
      deepest_ = std::max(deepest_, covered.size());
      first = i + 1;
      covered.begin = covered.end;
    }
  }

  // Whether a panel of it can be read again and again where it lies.
  bool SuitsCaches(const Matrix& weights) const {
    const int64_t stride = weights.row_stride;
    if ((reinterpret_cast<uintptr_t>(weights.data) | stride) % kCacheLine != 0) return false;
    // Rows that are a large power of two apart compete for a few sets of the cache.
    return (stride & -stride) * deepest_ <= (has_narrow_loops_ ? 128 << 10 : 256 << 10);
  }

  int32_t input_;
  Window rows_;
  Window cols_;
  int64_t groups_;
  int64_t width_;
  Weight weight_;
  bool has_narrow_loops_;
  Images given_;
  bool is_padded_;  // Whether it reads a copy of the input.
  std::vector<tiles::Terms> terms_;
  std::vector<Panel> panels_;
  int64_t deepest_ = 0;
};

// One run. A task is a block of rows with some of the strips.
class Direct::Job {
 public:
  Job(const Direct& algorithm, const BoundTail& tail, const Images& images, const Matrix& weights,
      Storage& packed)
      : algorithm_(algorithm),
        tail_(tail),
        grid_(tail.tail().grid),
        images_(images),
        weights_(weights),
        outputs_(grid_.cols / algorithm.groups_),
        strips_(outputs_) {
    const int64_t threads = NumThreads();
    const int64_t rows = grid_.images * grid_.rows;
    const int64_t bytes = weights.rows * weights.cols * kFloatBytes;
    stack_rows_ = tail.tail().is_flat ? rows : grid_.rows;
    const bool by_whole_rows =
        tail.tail().needs_whole_rows || (bytes <= kResidentBytes && rows >= 64 * threads);
    // Each thread gets its share of the rows, or else of the weights, whichever is larger.
    by_rows_ = by_whole_rows || rows > grid_.cols;
    if (!by_rows_ && algorithm.groups_ == 1) strips_ = Strips(outputs_, threads);
    num_strips_ = algorithm.groups_ * strips_.count();
    strips_each_ = by_whole_rows ? num_strips_ : 1;
    across_ = num_strips_ / strips_each_;

    const bool is_read_often = rows > kFewRows || weights.row_stride % kWorstStride == 0;
    copies_ = !weights.HasDenseRows() || (is_read_often && !algorithm.SuitsCaches(weights));
    const int64_t tall_task = algorithm.has_narrow_loops_ ? kTallNarrowTask : kTallTask;
    constexpr int64_t kLargestCopy = 16 << 20;
    if (copies_ && (by_whole_rows || (rows > 2 * tall_task && bytes <= kLargestCopy))) {
      weights_ = algorithm.weight_.Pack(weights, packed);
      copies_ = false;
    }
    const int64_t short_task =
        std::clamp(kLeastTaskWork / (weights.rows * weights.cols), kShortTask, tall_task);
    // Whole tiles, or whole cache lines of a large result that is transposed on its way out.
    const int64_t unit = tail.tail().result.strides.col != 1 && stack_rows_ > tall_task ? 16 : 6;
    height_ =
        EvenPart(stack_rows_, by_whole_rows ? short_task : tall_task * (copies_ ? 2 : 1), unit);
    const auto tasks = [&] { return rows / stack_rows_ * CeilDiv(stack_rows_, height_) * across_; };
    while (height_ > kFewRows && threads > 1 &&
           tasks() < (tasks() % threads == 0 ? 2 : 8) * threads) {
      height_ = EvenPart(stack_rows_, CeilDiv(height_, 2), unit);
    }
    down_each_ = CeilDiv(stack_rows_, height_);
    down_ = rows / stack_rows_ * down_each_;
  }

  void Run() const {
    ParallelForEach<Workspace>(down_ * across_,
                               ProductWork(height_, weights_.rows, strips_each_ * kStrip),
                               [&](Workspace& space, int64_t task) { RunTask(space, task); });
  }

 private:
  struct Workspace {
    BoundTail::Space tail;
    Scratch left;
    Scratch partial;
    Scratch panel;
    // The strip and the panel that it has a copy of. Those of a broadcast weight share an address.
    std::pair<int64_t, const Panel*> held = {};
    bool has_read_all = false;
  };

  int64_t FirstStripOf(int64_t task) const {
    return (by_rows_ ? task % across_ : task / down_) * strips_each_;
  }

  Span ColsOf(int64_t strip) const {
    const Span own = strips_[strip % strips_.count()];
    const int64_t first = strip / strips_.count() * outputs_;
    return {first + own.begin, first + own.end};
  }

  Matrix WeightsOf(int64_t strip, const Panel& panel) const {
    const Span cols = ColsOf(strip);
    return weights_.Block(panel.depth.begin, cols.begin, panel.depth.size(), cols.size());
  }

  // What to fetch while this panel of the strip is multiplied.
  Matrix Upcoming(int64_t strip, const Panel& panel, int64_t next_strip) const {
    const std::span<const Panel> panels = algorithm_.panels_;
    const bool is_last = &panel == &panels.back();
    if (is_last && next_strip == strip && panels.size() == 1) return {};
    const Matrix next =
        is_last ? WeightsOf(next_strip, panels.front()) : WeightsOf(strip, *(&panel + 1));
    if (next.HasDenseRows()) return next;
    return next.Transposed().HasDenseRows() ? next.Transposed() : Matrix{};
  }

  void ListWindows(Span rows, int64_t group, const float** left) const {
    const int64_t step = algorithm_.cols_.stride * images_.pixel_stride;
    const int64_t width = algorithm_.width_;
    const int64_t height = grid_.rows / width;
    int64_t image = rows.begin / grid_.rows;
    int64_t y = rows.begin % grid_.rows / width;
    int64_t x = rows.begin % width;
    for (int64_t todo = rows.size(); todo > 0; x = 0) {
      const float* row = images_.Pixel(image, y * algorithm_.rows_.stride, 0) +
                         group * algorithm_.weight_.layout().inputs();
      for (; x < width && todo > 0; ++x, --todo) *left++ = row + x * step;
      if (++y == height) {
        y = 0;
        ++image;
      }
    }
  }

  void RunTask(Workspace& space, int64_t task) const {
    const int64_t block = by_rows_ ? task / across_ : task % down_;
    const int64_t top = block % down_each_ * height_;
    const int64_t first_row = block / down_each_ * stack_rows_ + top;
    const Span rows = {first_row, first_row + std::min(height_, stack_rows_ - top)};
    const int64_t first = FirstStripOf(task);
    const int64_t end = first + strips_each_;
    const int64_t next = task + 1 < down_ * across_ ? FirstStripOf(task + 1) : first;
    const Span cols = {ColsOf(first).begin, ColsOf(end - 1).end};
    auto* left = reinterpret_cast<const float**>(space.left.Get(height_ * int64_t{sizeof(float*)}));
    tiles::Multiplication product = {.left = {left, static_cast<size_t>(rows.size())},
                                     .partial = NewFloats(height_ * kStrip, space.partial)};
    tail_.Produce({rows, cols}, space.tail, [&](const tiles::Output& output) {
      for (int64_t strip = first; strip < end; ++strip) {
        if (strip == first || strip % strips_.count() == 0) {
          ListWindows(rows, strip / strips_.count(), left);
        }
        const tiles::Output own = output.From(0, ColsOf(strip).begin - cols.begin);
        MultiplyStrip(space, product, own, strip, strip + 1 < end ? strip + 1 : next);
      }
    });
    space.has_read_all = across_ == 1 && weights_.rows * weights_.row_stride <= 2 * kResidentBytes;
  }

  void MultiplyStrip(Workspace& space, tiles::Multiplication& product, const tiles::Output& output,
                     int64_t strip, int64_t next_strip) const {
    const std::span<const Panel> panels = algorithm_.panels_;
    for (const Panel& panel : panels) {
      const bool is_last = &panel == &panels.back();
      Matrix weights = WeightsOf(strip, panel);
      product.upcoming = space.has_read_all ? Matrix{} : Upcoming(strip, panel, next_strip);
      if (copies_) {
        const Matrix copy = FloatMatrix(NewFloats(algorithm_.deepest_ * kPanelStride, space.panel),
                                        weights.rows, weights.cols, kPanelStride);
        const std::pair wanted = {strip, &panel};
        if (std::exchange(space.held, wanted) != wanted) CopyMatrix(copy, weights);
        weights = copy;
      }
      product.terms = panel.terms;
      product.weights = RowsOf(weights);
      product.cols = weights.cols;
      product.resumes = &panel != &panels.front();
      product.output = is_last ? &output : nullptr;
      tail_.loops().multiply(product);
    }
  }

  const Direct& algorithm_;
  const BoundTail& tail_;
  const fusion::Grid grid_;
  const Images images_;
  Matrix weights_;
  const int64_t outputs_;  // Of a group.
  Strips strips_;          // Of a group.
  int64_t num_strips_;
  int64_t strips_each_;  // In a task.
  int64_t across_;
  int64_t stack_rows_;  // No task runs on from one stack of rows into the next.
  int64_t height_;
  int64_t down_each_;  // Tasks in a stack.
  int64_t down_;
  bool by_rows_;  // Whether consecutive tasks share their rows, and not their weights.
  bool copies_;   // Whether a task copies each panel before it reads it.
};

void Direct::Run(KrTensor* const* tensors, const BoundTail& tail) const {
  Storage padded;
  Storage packed;
  Images images = given_.At(DataOf<float>(tensors[input_]));
  if (is_padded_) images = Padded(images, rows_, cols_, padded);
  Job(*this, tail, images, weight_.Find(tensors, packed), packed).Run();
}

}  // namespace

std::unique_ptr<Algorithm> Directly(const Layouts& layouts, const Layer& layer) {
  return std::make_unique<Direct>(layouts, layer);
}

}  // namespace keyrail::cpu::network
