// Products for a group of threads that share memory, as on a GPU.
//
// A shared tile has a row for each step of the depth, with an element of each line. Threads move it
// in *quads*, which are four elements that are neighbours in the factor's memory.

template <typename T>
struct alignas(16) SharedQuad {
  T each[4];
};

constexpr int kThreadsDown = kThreads / kThreadsAcross;

// The padding spreads a line's steps over the banks. Tiles of double have no room for it.
template <typename T, int kLines>
constexpr int kSharedPitch = kLines + (sizeof(T) == 4 ? 4 : 0);

template <int kLines, int kDepth>
int LineOfQuad(Factor f, int quad) {
  return IsDeep(f) ? quad / (kDepth / 4) : quad % (kLines / 4) * 4;
}

template <int kLines, int kDepth>
int StepOfQuad(Factor f, int quad) {
  return IsDeep(f) ? quad % (kDepth / 4) * 4 : quad / (kLines / 4);
}

// Reads this thread's quads of a tile into registers.
template <typename T, int kLines, int kDepth>
void FetchQuads(Factor f, int64_t first_line, int64_t first_k, int64_t end_k, T* out) {
  KR_UNROLL
  for (int i = 0; i < kLines * kDepth / 4 / kThreads; ++i) {
    const int64_t line = first_line + LineOfQuad<kLines, kDepth>(f, i * kThreads + KR_THREAD);
    const int64_t k = first_k + StepOfQuad<kLines, kDepth>(f, i * kThreads + KR_THREAD);
    const int along = IsDeep(f) ? 1 : 0;
    if ((HasDenseLines(f) && k + 4 <= end_k) ||
        (HasDenseSteps(f) && k < end_k && line + 4 <= f.lines)) {
      FetchNeighbours<T, 4>(f, SpotOfLine(f, line).offset + SpotOfStep(f, k).offset, out + 4 * i);
      continue;
    }
    KR_UNROLL
    for (int j = 0; j < 4; ++j) {
      const FactorSpot own = SpotOfLine(f, line + j * (1 - along));
      out[4 * i + j] =
          k + j * along < end_k ? FetchElement(f, own, SpotOfStep(f, k + j * along)) : T(0);
    }
  }
}

template <typename T, int kLines, int kDepth>
void ShareQuads(Factor f, const T* quads, local T* tile) {
  constexpr int kPitch = kSharedPitch<T, kLines>;
  KR_UNROLL
  for (int i = 0; i < kLines * kDepth / 4 / kThreads; ++i) {
    local T* to = tile + StepOfQuad<kLines, kDepth>(f, i * kThreads + KR_THREAD) * kPitch +
                  LineOfQuad<kLines, kDepth>(f, i * kThreads + KR_THREAD);
    KR_UNROLL
    for (int j = 0; j < 4; ++j) to[IsDeep(f) ? j * kPitch : j] = quads[4 * i + j];
  }
}

// Which line of a tile the `index`-th of a thread is. It has quads that are far apart, so that
// neighbouring threads read neighbouring ones.
int LineOfThread(int thread, int threads, int index) {
  return (index / 4 * threads + thread) * 4 + index % 4;
}

// Adds the product of two shared tiles to this thread's kRows by kCols sums.
template <typename T, int kRows, int kCols, int kDepth>
void AddSharedProduct(local const T* left, local const T* right, T* sums) {
  using Quad = SharedQuad<T>;
  KR_UNROLL
  for (int k = 0; k < kDepth; ++k) {
    local const Quad* rows =
        reinterpret_cast<local const Quad*>(left + k * kSharedPitch<T, kThreadsDown * kRows>);
    local const Quad* cols =
        reinterpret_cast<local const Quad*>(right + k * kSharedPitch<T, kThreadsAcross * kCols>);
    Quad x[kRows / 4];
    Quad y[kCols / 4];
    KR_UNROLL
    for (int i = 0; i < kRows / 4; ++i) x[i] = rows[i * kThreadsDown + KR_THREAD / kThreadsAcross];
    KR_UNROLL
    for (int j = 0; j < kCols / 4; ++j)
      y[j] = cols[j * kThreadsAcross + KR_THREAD % kThreadsAcross];
    KR_UNROLL
    for (int i = 0; i < kRows * kCols; ++i) {
      sums[i] =
          MultiplyAdd(x[i / kCols / 4].each[i / kCols % 4], y[i % kCols / 4].each[i % 4], sums[i]);
    }
  }
}

// Sets this thread's kSide by kSide sums. While it multiplies one pair of tiles, the next is on its
// way from memory. It starts with a barrier.
template <typename T, int kSide>
void SumSharedTiles(Factor a, int64_t first_row, Factor b, int64_t first_col, int64_t first_k,
                    int64_t end_k, local T* shared, T* sums) {
  constexpr int kDepth = kSharedTileArea / kSide;
  constexpr int kRows = kThreadsDown * kSide;
  constexpr int kCols = kThreadsAcross * kSide;
  local T* right = shared + kDepth * kSharedPitch<T, kRows>;
  T of_a[kRows * kDepth / kThreads];
  T of_b[kCols * kDepth / kThreads];
  KR_UNROLL
  for (int i = 0; i < kSide * kSide; ++i) sums[i] = 0;
  for (int64_t k = first_k; k < end_k + kDepth; k += kDepth) {
    KR_BARRIER();
    if (k > first_k) {
      ShareQuads<T, kRows, kDepth>(a, of_a, shared);
      ShareQuads<T, kCols, kDepth>(b, of_b, right);
    }
    KR_BARRIER();
    FetchQuads<T, kRows, kDepth>(a, first_row, k, end_k, of_a);
    FetchQuads<T, kCols, kDepth>(b, first_col, k, end_k, of_b);
    if (k > first_k) AddSharedProduct<T, kSide, kSide, kDepth>(shared, right, sums);
  }
}

// Each thread has kSide rows and columns. With 8 there are no registers left for totals, so the
// host keeps the depth short.
template <typename T, int kSides, int kSide>
void MultiplySharedTile(ProductTask task, local T* shared) {
  constexpr int kCols = kThreadsAcross * kSide;
  T totals[kSide * kSide];
  if constexpr (kSide > 4) {
    SumSharedTiles<T, kSide>(task.a, task.first_row, task.b, task.first_col, task.first_k,
                             task.end_k, shared, totals);
  } else {
    KR_UNROLL
    for (int i = 0; i < kSide * kSide; ++i) totals[i] = 0;
    for (int64_t k = task.first_k; k < task.end_k; k += 2 * kTermsAtOnce) {
      T sums[kSide * kSide];
      SumSharedTiles<T, kSide>(task.a, task.first_row, task.b, task.first_col, k,
                               Lesser(k + 2 * kTermsAtOnce, task.end_k), shared, sums);
      KR_UNROLL
      for (int i = 0; i < kSide * kSide; ++i) totals[i] += sums[i];
    }
  }
  // The results pass through shared memory, so that neighbouring threads write neighbouring ones.
  const int down = KR_THREAD / kThreadsAcross;
  for (int pass = 0; pass < kSide; ++pass) {
    KR_BARRIER();
    KR_UNROLL
    for (int j = 0; j < kSide; ++j) {
      shared[down * kCols + LineOfThread(KR_THREAD % kThreadsAcross, kThreadsAcross, j)] =
          totals[j];
    }
    KR_UNROLL
    for (int i = kSide; i < kSide * kSide; ++i) totals[i - kSide] = totals[i];
    KR_BARRIER();
    for (int i = KR_THREAD; i < kThreadsDown * kCols; i += kThreads) {
      const int64_t row = task.first_row + LineOfThread(i / kCols, kThreadsDown, pass);
      const int64_t col = task.first_col + i % kCols;
      if (row < task.a.lines && col < task.b.lines) {
        FinishResult<T, kSides>(task, row, col, shared[i]);
      }
    }
  }
}

// The group takes kRows rows and `cols` columns, a power of two. The threads of a column take turns
// along the depth, with kRun elements each.
template <typename T, int kSides, int kRows, int kRun>
void StreamTogether(ProductTask task, int cols, local T* shared) {
  const int turns = kThreads / cols;
  const bool is_deep = IsDeep(task.b);
  const int turn = is_deep ? KR_THREAD % turns : KR_THREAD / cols;
  const int col = is_deep ? KR_THREAD / turns : KR_THREAD % cols;
  const FactorSpot line = SpotOfLine(task.b, task.first_col + col);
  const int64_t stride = turns * kRun;
  T totals[kRows];
  KR_UNROLL
  for (int i = 0; i < kRows; ++i) totals[i] = 0;
  for (int64_t k = task.first_k + turn * kRun; k < task.end_k; k += stride) {
    T weights[kRun];
    FetchAlong<T, kRun>(task.b, line, k, task.end_k, weights);
    KR_UNROLL
    for (int i = 0; i < kRows; ++i) {
      T inputs[kRun];
      FetchAlong<T, kRun>(task.a, SpotOfLine(task.a, task.first_row + i), k, task.end_k, inputs);
      T sum = 0;
      KR_UNROLL
      for (int j = 0; j < kRun; ++j) sum = MultiplyAdd(inputs[j], weights[j], sum);
      totals[i] += sum;
    }
  }
  KR_UNROLL
  for (int i = 0; i < kRows; ++i) shared[(turn * kRows + i) * cols + col] = totals[i];
  KR_BARRIER();
  for (int i = KR_THREAD; i < kRows * cols; i += kThreads) {
    T total = 0;
    for (int other = 0; other < turns; ++other) total += shared[other * kRows * cols + i];
    if (task.first_row + i / cols < task.a.lines && task.first_col + i % cols < task.b.lines) {
      FinishResult<T, kSides>(task, task.first_row + i / cols, task.first_col + i % cols, total);
    }
  }
}
