// Products for one thread with vector registers and caches, as on a CPU.
//
// A *panel* is two vectors' worth of columns, packed step by step. A *sliver* is kSliverRows rows.
// The sums of one of each stay in registers.

template <typename T>
constexpr int kLaneCount = kVectorBytes == 0 ? 1 : kVectorBytes / sizeof(T);
template <typename T>
using LaneVector = Vector<T, kLaneCount<T>>;

template <typename T>
LaneVector<T> InEveryLane(T x) {
  if constexpr (kVectorBytes == 0) {
    return x;
  } else {
    LaneVector<T> all;
    KR_UNROLL
    for (int j = 0; j < kLaneCount<T>; ++j) all[j] = x;
    return all;
  }
}

// One round of transposing a square of vectors: blocks of kSpan lanes cross the diagonal.
template <typename T, int kSpan>
void SwapLaneBlocks(LaneVector<T>* square) {
  if constexpr (kSpan < kLaneCount<T>) {
    KR_UNROLL
    for (int i = 0; i < kLaneCount<T>; ++i) {
      if ((i & kSpan) != 0) continue;
      const LaneVector<T> upper = square[i];
      const LaneVector<T> lower = square[i + kSpan];
      LaneVector<T> first;
      LaneVector<T> second;
      KR_UNROLL
      for (int j = 0; j < kLaneCount<T>; ++j) {
        first[j] = (j & kSpan) != 0 ? lower[j ^ kSpan] : upper[j];
        second[j] = (j & kSpan) != 0 ? lower[j] : upper[j ^ kSpan];
      }
      square[i] = first;
      square[i + kSpan] = second;
    }
    SwapLaneBlocks<T, 2 * kSpan>(square);
  }
}

// `sums` gets two vectors for each row.
template <typename T>
void MultiplySliver(const T* sliver, int row_stride, int depth_stride, const LaneVector<T>* panel,
                    int depth, LaneVector<T>* sums) {
  using V = LaneVector<T>;
  KR_UNROLL
  for (int i = 0; i < 2 * kSliverRows; ++i) sums[i] = InEveryLane(0);
  for (int64_t k = 0; k < depth; ++k) {
    const V left = panel[2 * k];
    const V right = panel[2 * k + 1];
    KR_UNROLL
    for (int i = 0; i < kSliverRows; ++i) {
      const V x = InEveryLane(sliver[i * row_stride + k * depth_stride]);
      sums[2 * i] = MultiplyAdd<V>(x, left, sums[2 * i]);
      sums[2 * i + 1] = MultiplyAdd<V>(x, right, sums[2 * i + 1]);
    }
  }
}

// Copies `depth` elements from each of `count` lines to rows of `out` that are `pitch` apart.
template <typename T>
void StageLines(Factor f, int64_t first_line, int count, int64_t first_k, int depth, T* out,
                int pitch) {
  const int dtype = f.form[kFactorDType];
  const int64_t stride = f.measures[kDepthStride];
  global const char* first = f.first + first_k * stride;
  if (HasDenseLines(f)) {
    for (int i = 0; i < count; ++i) {
      global const char* line = first + SpotOfLine(f, first_line + i).offset;
      for (int64_t k = 0; k < depth; ++k) out[i * pitch + k] = LoadAt(line, k, dtype);
    }
    return;
  }
  for (int64_t k = 0; k < depth; ++k) {
    for (int i = 0; i < count; ++i) {
      out[i * pitch + k] = Load(first + SpotOfLine(f, first_line + i).offset + k * stride, dtype);
    }
  }
}

// The spots of neighbouring lines, apart so that they can be read as vectors.
struct LineSpots {
  int64_t first_line;
  int64_t offsets[kMostStreamedCols];
  int ys[kMostStreamedCols];
  int xs[kMostStreamedCols];
};

// Rounds `count` up to whole panels.
template <typename T>
void FindLines(Factor f, int64_t first_line, int count, LineSpots* spots) {
  spots->first_line = first_line;
  for (int j = 0; j < ((count - 1) | (2 * kLaneCount<T> - 1)) + 1; ++j) {
    const FactorSpot spot = SpotOfLine(f, first_line + j);
    spots->offsets[j] = spot.offset;
    spots->ys[j] = spot.y;
    spots->xs[j] = spot.x;
  }
}

// One step of a panel, which starts at line `from` of `spots`.
template <typename T>
void FetchAcross(Factor f, const LineSpots* spots, int from, FactorSpot step, T* out) {
  constexpr int kWidth = 2 * kLaneCount<T>;
  const int64_t at = spots->offsets[from] + step.offset;
  if (HasDenseSteps(f) && f.form[kFactorKind] == kPatchFactor) {
    // Away from the image's first and last pixels, what lies in the padding's place can be read.
    const int64_t* rows = f.measures + kImageAxes;
    const int64_t width = rows[kImageMeasures + kImageSize];
    const int64_t pixel = (spots->ys[from] + step.y) * width + spots->xs[from] + step.x;
    if (pixel >= 0 && pixel + kWidth <= rows[kImageSize] * width) {
      T read[kWidth];
      FetchNeighbours<T, kWidth>(f, at, read);
      KR_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        const T value = read[j];
        const bool is_inside =
            IsInImage(f, spots->ys[from + j] + step.y, spots->xs[from + j] + step.x);
        read[j] = is_inside ? value : T(0);
      }
      KR_UNROLL
      for (int j = 0; j < kWidth; ++j) out[j] = read[j];
      return;
    }
  } else if (HasDenseSteps(f) && spots->first_line + from + kWidth <= f.lines) {
    FetchNeighbours<T, kWidth>(f, at, out);
    return;
  }
  for (int j = 0; j < kWidth; ++j) {
    const FactorSpot line = {spots->offsets[from + j], spots->ys[from + j], spots->xs[from + j]};
    out[j] = FetchElement(f, line, step);
  }
}

// Each panel has room for kTermsAtOnce steps, and one more so that they use different cache sets.
constexpr int kPanelVectors = 2 * (kTermsAtOnce + 1);

template <typename T>
void PackPanels(Factor f, const LineSpots* spots, int panels, int64_t first_k, int depth,
                LaneVector<T>* out) {
  constexpr int kLanes = kLaneCount<T>;
  const int transposed = HasDenseLines(f) ? depth / kLanes * kLanes : 0;
  for (int half_panel = 0; half_panel < 2 * panels; ++half_panel) {
    LaneVector<T>* to = out + half_panel / 2 * kPanelVectors + half_panel % 2;
    for (int k = 0; k < transposed; k += kLanes) {
      const int64_t step = SpotOfStep(f, first_k + k).offset;
      LaneVector<T> square[kLanes];
      KR_UNROLL
      for (int j = 0; j < kLanes; ++j) {
        FetchNeighbours<T, kLanes>(f, spots->offsets[half_panel * kLanes + j] + step,
                                   reinterpret_cast<T*>(square + j));
      }
      SwapLaneBlocks<T, 1>(square);
      KR_UNROLL
      for (int j = 0; j < kLanes; ++j) to[2 * (k + j)] = square[j];
    }
  }
  for (int k = transposed; k < depth; ++k) {
    const FactorSpot step = SpotOfStep(f, first_k + k);
    for (int panel = 0; panel < panels; ++panel) {
      FetchAcross(f, spots, panel * 2 * kLanes, step,
                  reinterpret_cast<T*>(out + panel * kPanelVectors + 2 * k));
    }
  }
}

// `totals` has rows that are `pitch` apart.
template <typename T, int kSides>
void FinishRows(ProductTask task, int64_t first_row, int rows, int cols, const T* totals,
                int pitch) {
  for (int i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j) {
      FinishResult<T, kSides>(task, first_row + i, task.first_col + j, totals[i * pitch + j]);
    }
  }
}

template <typename T, int kSides>
void MultiplyOwnTile(ProductTask task, int rows, int cols) {
  using V = LaneVector<T>;
  constexpr int kLanes = kLaneCount<T>;
  constexpr int kRowVectors = kMostTileBytes / sizeof(T) / kLanes;
  V packed[kRowVectors / 2 * kPanelVectors];
  V totals[kMostTileRows * kRowVectors];
  T sliver[kSliverRows * kTermsAtOnce];
  LineSpots spots;
  FindLines(task.b, task.first_col, cols, &spots);
  const int panels = (cols + 2 * kLanes - 1) / (2 * kLanes);
  for (int64_t k = task.first_k; k < task.end_k; k += kTermsAtOnce) {
    const int depth = Lesser(kTermsAtOnce, task.end_k - k);
    PackPanels(task.b, &spots, panels, k, depth, packed);
    for (int row = 0; row < rows; row += kSliverRows) {
      StageLines(task.a, task.first_row + row, kSliverRows, k, depth, sliver, kTermsAtOnce);
      V* own = totals + row * kRowVectors;
      for (int panel = 0; panel < panels; ++panel) {
        V sums[2 * kSliverRows];
        MultiplySliver(sliver, kTermsAtOnce, 1, packed + panel * kPanelVectors, depth, sums);
        KR_UNROLL
        for (int i = 0; i < 2 * kSliverRows; ++i) {
          V* total = own + i / 2 * kRowVectors + 2 * panel + i % 2;
          *total = k == task.first_k ? sums[i] : *total + sums[i];
        }
      }
      if (k + depth < task.end_k) continue;
      FinishRows<T, kSides>(task, task.first_row + row, Lesser(kSliverRows, rows - row), cols,
                            reinterpret_cast<const T*>(own), kRowVectors * kLanes);
    }
  }
}

template <typename T>
T SumOfLanes(LaneVector<T> vector) {
  T* lanes = reinterpret_cast<T*>(&vector);
  KR_UNROLL
  for (int j = kLaneCount<T> - 1; j > 0; --j) lanes[(j - 1) / 2] += lanes[j];
  return lanes[0];
}

// Each lane sums few enough terms of this many.
constexpr int kStreamedDepth = 2048;

// Adds the products of staged rows with one dense line to `totals`.
template <typename T, int kRows>
void AddDotProducts(const LaneVector<T>* staged, Factor f, FactorSpot line, int64_t first_k,
                    int depth, T* totals) {
  using V = LaneVector<T>;
  constexpr int kLanes = kLaneCount<T>;
  constexpr int kVectors = kLanes > 8 ? 2 : 4;
  constexpr int kChains = kRows > 2 ? 2 : kVectors;
  V sums[kRows * kChains];
  KR_UNROLL
  for (int i = 0; i < kRows * kChains; ++i) sums[i] = InEveryLane(0);
  int64_t k = 0;
  for (; k + kVectors * kLanes <= depth; k += kVectors * kLanes) {
    V weights[kVectors];
    FetchNeighbours<T, kVectors * kLanes>(f, line.offset + SpotOfStep(f, first_k + k).offset,
                                          reinterpret_cast<T*>(weights));
    KR_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      V* sum = sums + i / kVectors * kChains + i % kChains;
      *sum = MultiplyAdd<V>(staged[(i / kVectors * kStreamedDepth + k) / kLanes + i % kVectors],
                            weights[i % kVectors], *sum);
    }
  }
  T rest[kRows];
  KR_UNROLL
  for (int i = 0; i < kRows; ++i) {
    V sum = sums[i * kChains];
    KR_UNROLL
    for (int chain = 1; chain < kChains; ++chain) sum += sums[i * kChains + chain];
    rest[i] = SumOfLanes(sum);
  }
  for (; k < depth; ++k) {
    const T weight = FetchElement(f, line, SpotOfStep(f, first_k + k));
    KR_UNROLL
    for (int i = 0; i < kRows; ++i) {
      rest[i] =
          MultiplyAdd(reinterpret_cast<const T*>(staged)[i * kStreamedDepth + k], weight, rest[i]);
    }
  }
  KR_UNROLL
  for (int i = 0; i < kRows; ++i) totals[i * kMostStreamedCols] += rest[i];
}

// The same for all the lines, which it reads one step at a time.
template <typename T, int kRows>
void AddScaledSteps(const T* staged, Factor f, const LineSpots* spots, int cols, int64_t first_k,
                    int depth, LaneVector<T>* totals) {
  using V = LaneVector<T>;
  constexpr int kLanes = kLaneCount<T>;
  constexpr int kRowVectors = kMostStreamedCols / kLanes;
  constexpr int kStepsAtOnce = 16;
  for (int first = 0; first < depth; first += kStepsAtOnce) {
    const int count = Lesser(kStepsAtOnce, depth - first);
    FactorSpot steps[kStepsAtOnce];
    for (int k = 0; k < count; ++k) steps[k] = SpotOfStep(f, first_k + first + k);
    for (int col = 0; col < cols; col += 2 * kLanes) {
      V sums[2 * kRows];
      KR_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) sums[i] = InEveryLane(0);
      for (int k = 0; k < count; ++k) {
        V read[2];
        FetchAcross(f, spots, col, steps[k], reinterpret_cast<T*>(read));
        KR_UNROLL
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] = MultiplyAdd<V>(InEveryLane(staged[i / 2 * kStreamedDepth + first + k]),
                                   read[i % 2], sums[i]);
        }
      }
      KR_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        totals[i / 2 * kRowVectors + col / kLanes + i % 2] += sums[i];
      }
    }
  }
}

// Takes up to kRows rows.
template <typename T, int kSides, int kRows>
void StreamAlone(ProductTask task, int rows, int cols) {
  using V = LaneVector<T>;
  constexpr int kLanes = kLaneCount<T>;
  V staged[kRows * kStreamedDepth / kLanes];
  V totals[kRows * kMostStreamedCols / kLanes];
  LineSpots spots;
  if (!HasDenseLines(task.b)) FindLines(task.b, task.first_col, cols, &spots);
  for (int i = 0; i < kRows * kMostStreamedCols / kLanes; ++i) totals[i] = InEveryLane(0);
  for (int64_t k = task.first_k; k < task.end_k; k += kStreamedDepth) {
    const int depth = Lesser(kStreamedDepth, task.end_k - k);
    StageLines(task.a, task.first_row, kRows, k, depth, reinterpret_cast<T*>(staged),
               kStreamedDepth);
    if (!HasDenseLines(task.b)) {
      AddScaledSteps<T, kRows>(reinterpret_cast<const T*>(staged), task.b, &spots, cols, k, depth,
                               totals);
      continue;
    }
    for (int j = 0; j < cols; ++j) {
      AddDotProducts<T, kRows>(staged, task.b, SpotOfLine(task.b, task.first_col + j), k, depth,
                               reinterpret_cast<T*>(totals) + j);
    }
  }
  FinishRows<T, kSides>(task, task.first_row, rows, cols, reinterpret_cast<const T*>(totals),
                        kMostStreamedCols);
}
