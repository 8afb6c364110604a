// Attention for a block of queries, as two tiled products with a running softmax between them.

// 0, or NaN if a value from that key on is not finite: a weight of zero still passes that on.
template <typename T>
T SumOfHiddenValues(AttentionTask<T> task, int64_t col, int64_t first_key, int stride) {
  T sum = 0;
  for (int64_t key = first_key; key < task.end_key; key += stride) {
    sum +=
        FetchElement(task.values, SpotOfLine(task.values, col), SpotOfStep(task.values, key)) * 0;
  }
  return sum;
}

// Turns one panel's products with `count` keys into weights. `shrinks` gets the factor by which
// each query's earlier sums shrink.
template <typename T>
void WeighPanel(AttentionTask<T> task, int64_t first_query, int64_t first_key, int count, T* scores,
                T* largest, T* totals, T* shrinks) {
  constexpr int kWidth = 2 * kLaneCount<T>;
  T tops[kWidth];
  T sums[kWidth];
  for (int j = 0; j < kWidth; ++j) tops[j] = largest[j];
  for (int i = 0; i < count; ++i) {
    T row[kWidth];
    KR_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      row[j] = ScoreOf(task, first_query + j, first_key + i, scores[i * kWidth + j]);
    }
    KR_UNROLL
    for (int j = 0; j < kWidth; ++j) scores[i * kWidth + j] = row[j];
  }
  for (int i = 0; i < count; ++i) {
    KR_UNROLL
    for (int j = 0; j < kWidth; ++j) tops[j] = LargerScore(tops[j], scores[i * kWidth + j]);
  }
  for (int j = 0; j < kWidth; ++j) {
    shrinks[j] = largest[j] - BaseOfScores(tops[j]);
    largest[j] = tops[j];
    tops[j] = BaseOfScores(tops[j]);
    sums[j] = 0;
  }
  for (int i = 0; i < count; ++i) {
    KR_UNROLL
    for (int j = 0; j < kWidth; ++j) scores[i * kWidth + j] -= tops[j];
  }
  // As one more row, the shrinks share the long loop.
  for (int j = 0; j < kWidth; ++j) scores[count * kWidth + j] = shrinks[j];
  for (int64_t i = 0; i < (count + 1) * kWidth; ++i) scores[i] = exp(scores[i]);
  for (int i = 0; i < count; ++i) {
    KR_UNROLL
    for (int j = 0; j < kWidth; ++j) sums[j] += scores[i * kWidth + j];
  }
  for (int j = 0; j < kWidth; ++j) {
    shrinks[j] = scores[count * kWidth + j];
    totals[j] = totals[j] * shrinks[j] + sums[j];
  }
}

// For one thread on its own. The lanes of its vectors are queries, so the softmax never crosses
// them. The slivers are keys in the first product, and columns of the values in the second.
template <typename T>
void AttendByPanels(AttentionTask<T> task, int queries) {
  using V = LaneVector<T>;
  constexpr int kWidth = 2 * kLaneCount<T>;
  constexpr int kQueries = kMostQueryBytes / sizeof(T);
  constexpr int kKeys = 11 * kSliverRows;
  constexpr int kPadded = kMostHeadWidth + kSliverRows;
  V packed[kQueries / kWidth * kPanelVectors];
  V results[kQueries / kWidth * 2 * kPadded];
  V scores[2 * (kKeys + 1)];
  T keys[kKeys * kMostHeadWidth];
  T values[kKeys * kPadded];
  T largest[kQueries];
  T totals[kQueries];
  int64_t measures[2];
  const Factor by_key = ValuesByKey(task.values, task.keys.lines, measures);
  const int width = task.width;
  const int cols = task.values.lines;
  const int pitch = (cols + kSliverRows - 1) / kSliverRows * kSliverRows;
  const int panels = (queries + kWidth - 1) / kWidth;
  LineSpots spots;
  FindLines(task.queries, task.first_query, queries, &spots);
  PackPanels(task.queries, &spots, panels, 0, width, packed);
  for (int i = 0; i < kKeys * pitch; ++i) values[i] = 0;
  for (int i = 0; i < panels * 2 * pitch; ++i) results[i] = InEveryLane(0);
  for (int i = 0; i < kQueries; ++i) largest[i] = T(-INFINITY);
  for (int i = 0; i < kQueries; ++i) totals[i] = 0;

  const int64_t end = EndOfSeenKeys(task, task.first_query + queries);
  for (int64_t first = 0; first < end; first += kKeys) {
    const int count = Lesser(kKeys, end - first);
    StageLines(task.keys, first, (count + kSliverRows - 1) / kSliverRows * kSliverRows, 0, width,
               keys, width);
    StageLines(by_key, first, count, 0, cols, values, pitch);
    for (int panel = 0; panel < panels; ++panel) {
      V sums[2 * kSliverRows];
      for (int key = 0; key < count; key += kSliverRows) {
        MultiplySliver(keys + key * width, width, 1, packed + panel * kPanelVectors, width, sums);
        KR_UNROLL
        for (int i = 0; i < 2 * kSliverRows; ++i) scores[2 * key + i] = sums[i];
      }
      V shrinks[2];
      WeighPanel(task, task.first_query + panel * kWidth, first, count,
                 reinterpret_cast<T*>(scores), largest + panel * kWidth, totals + panel * kWidth,
                 reinterpret_cast<T*>(shrinks));
      for (int col = 0; col < cols; col += kSliverRows) {
        MultiplySliver(values + col, 1, pitch, scores, count, sums);
        V* own = results + 2 * (panel * pitch + col);
        KR_UNROLL
        for (int i = 0; i < 2 * kSliverRows; ++i) {
          own[i] = MultiplyAdd<V>(own[i], shrinks[i % 2], sums[i]);
        }
      }
    }
  }
  for (int col = 0; col < cols; ++col) values[col] = 0;
  for (int64_t key = end; key < task.end_key; ++key) {
    StageLines(by_key, key, 1, 0, cols, keys, 0);
    for (int col = 0; col < cols; ++col) values[col] += keys[col] * 0;
  }
  for (int i = 0; i < queries; ++i) {
    const T* own = reinterpret_cast<const T*>(results) + i / kWidth * pitch * kWidth + i % kWidth;
    for (int64_t col = 0; col < cols; ++col) {
      FinishAttention(task, task.first_query + i, col, own[col * kWidth] + values[col], largest[i],
                      totals[i]);
    }
  }
}

// Gives each thread, for each of its four queries, the largest or the sum of what the threads
// across the tile have.
template <typename T, bool kSums>
void FoldAcrossTile(T* own, local T* shared) {
  local T* rows = shared + KR_THREAD / kThreadsAcross * 4 * kThreadsAcross;
  KR_BARRIER();
  KR_UNROLL
  for (int i = 0; i < 4; ++i) rows[i * kThreadsAcross + KR_THREAD % kThreadsAcross] = own[i];
  KR_BARRIER();
  KR_UNROLL
  for (int i = 0; i < 4; ++i) {
    own[i] = rows[i * kThreadsAcross];
    for (int j = 1; j < kThreadsAcross; ++j) {
      const T other = rows[i * kThreadsAcross + j];
      own[i] = kSums ? own[i] + other : LargerScore(own[i], other);
    }
  }
}

// For a group of threads, each of which has four queries, four keys of each block, and kCols of the
// values' columns.
template <typename T, int kCols>
void AttendBySharedTiles(AttentionTask<T> task, local T* shared) {
  constexpr int kQueries = 4 * kThreadsDown;
  constexpr int kKeys = 4 * kThreadsAcross;
  constexpr int kDepth = kSharedTileArea / 4;
  constexpr int kAllCols = kThreadsAcross * kCols;
  constexpr int kPitch = kSharedPitch<T, kQueries>;
  const int across = KR_THREAD % kThreadsAcross;
  const int down = KR_THREAD / kThreadsAcross;
  const int64_t first_query = task.first_query + 4 * down;
  local T* of_values = shared + kDepth * kPitch;
  T largest[4];
  T totals[4];
  T results[4 * kCols];
  KR_UNROLL
  for (int i = 0; i < 4 * kCols; ++i) {
    results[i] = 0;
    totals[i % 4] = 0;
    largest[i % 4] = T(-INFINITY);
  }
  const int64_t end = EndOfSeenKeys(task, task.first_query + kQueries);
  for (int64_t first = 0; first < end; first += kKeys) {
    T scores[16];
    SumSharedTiles<T, 4>(task.queries, task.first_query, task.keys, first, 0, task.width, shared,
                         scores);
    T tops[4];
    KR_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int64_t key = first + 4 * across + i % 4;
      scores[i] = key < end ? ScoreOf(task, first_query + i / 4, key, scores[i]) : T(-INFINITY);
      tops[i / 4] = LargerScore(i % 4 == 0 ? largest[i / 4] : tops[i / 4], scores[i]);
    }
    FoldAcrossTile<T, false>(tops, shared);
    KR_UNROLL
    for (int i = 0; i < 4; ++i) {
      const T base = BaseOfScores(tops[i]);
      const T shrink = exp(largest[i] - base);
      largest[i] = tops[i];
      T sum = 0;
      KR_UNROLL
      for (int j = 0; j < 4; ++j) {
        scores[4 * i + j] = exp(scores[4 * i + j] - base);
        sum += scores[4 * i + j];
      }
      totals[i] = totals[i] * shrink + sum;
      KR_UNROLL
      for (int j = 0; j < kCols; ++j) results[i * kCols + j] *= shrink;
    }
    for (int part = 0; part < kKeys; part += kDepth) {
      T quads[kAllCols * kDepth / kThreads];
      FetchQuads<T, kAllCols, kDepth>(task.values, task.first_col, first + part, end, quads);
      KR_BARRIER();
      ShareQuads<T, kAllCols, kDepth>(task.values, quads, of_values);
      if (4 * across / kDepth * kDepth == part) {
        KR_UNROLL
        for (int i = 0; i < 16; ++i) {
          shared[(4 * across % kDepth + i % 4) * kPitch + 4 * down + i / 4] = scores[i];
        }
      }
      KR_BARRIER();
      AddSharedProduct<T, 4, kCols, kDepth>(shared, of_values, results);
    }
  }
  FoldAcrossTile<T, true>(totals, shared);
  // Each column's hidden values are shared out among a few threads.
  constexpr int kTurns = kThreads > kAllCols ? kThreads / kAllCols : 1;
  KR_BARRIER();
  for (int i = KR_THREAD; i < kTurns * kAllCols; i += kThreads) {
    shared[i] = SumOfHiddenValues(task, task.first_col + i % kAllCols, end + i / kAllCols, kTurns);
  }
  KR_BARRIER();
  // A copy, which may leave the registers, so that the last loop need not be unrolled.
  T finals[4 * kCols + 8];
  KR_UNROLL
  for (int i = 0; i < 4 * kCols; ++i) {
    finals[i] = results[i];
    finals[4 * kCols + i % 4] = largest[i % 4];
    finals[4 * kCols + 4 + i % 4] = totals[i % 4];
  }
  const int count = Lesser(4, task.queries.lines - first_query) * kCols;
  for (int i = 0; i < count; ++i) {
    const int col = LineOfThread(across, kThreadsAcross, i % kCols);
    if (task.first_col + col >= task.values.lines) continue;
    T sum = finals[i];
    for (int turn = 0; turn < kTurns; ++turn) sum += shared[turn * kAllCols + col];
    FinishAttention(task, first_query + i / kCols, task.first_col + col, sum,
                    finals[4 * kCols + i / kCols], finals[4 * kCols + 4 + i / kCols]);
  }
}
