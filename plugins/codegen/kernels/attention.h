// Attention with a running softmax: each query keeps its largest score so far, the total of its
// weights and its weighted sum of values, and rescales the last two when the first grows.
//
// This file has what the methods share, and the one in which a group takes one query.

// One head, and the part of it that a group works on. The lines of `values` are its columns.
template <typename T>
struct AttentionTask {
  Factor queries;
  Factor keys;
  Factor values;
  int64_t width;  // Of a query.
  global const char* mask;
  global const char* bias;
  const int64_t* strides;  // Of the mask and then the bias, each along the queries and the keys.
  const int64_t* dtypes;   // Of the result, the mask and the bias.
  const int64_t* flags;    // By AttentionFlag.
  T scale;
  T fill;
  int64_t first_query;
  int64_t first_col;
  int64_t first_key;
  int64_t end_key;
  global char* results;
  global T* log_totals;
  global T* partial;  // If the keys are in slices: this one's sums, largest score and total.
};

// What the softmax gets for a product of a query and a key.
template <typename T>
T ScoreOf(AttentionTask<T> task, int64_t query, int64_t key, T product) {
  const int64_t row = Lesser(query, task.queries.lines - 1);
  global const char* mask = task.mask + row * task.strides[0] + key * task.strides[1];
  T score = product * task.scale;
  bool is_seen = task.flags[kIsCausal] == 0 || key <= query;
  if (task.dtypes[1] == kBool) {
    is_seen = is_seen & (*mask != 0);
  } else if (task.dtypes[1] != kNoDType) {
    score += Load(mask, task.dtypes[1]);
  }
  const T hidden = task.flags[kAddsFill] != 0 ? score + task.fill : task.fill;
  score = is_seen ? score : hidden;
  if (task.dtypes[2] == kNoDType) return score;
  return score + Load(task.bias + row * task.strides[2] + key * task.strides[3], task.dtypes[2]);
}

// A NaN is passed over here, and reaches the result through its weight.
template <typename T>
T LargerScore(T largest, T score) {
  return score > largest ? score : largest;
}

// What is subtracted from the scores.
template <typename T>
T BaseOfScores(T largest) {
  return largest == T(-INFINITY) ? T(0) : largest;
}

template <typename T>
void FinishAttention(AttentionTask<T> task, int64_t query, int64_t col, T sum, T largest, T total) {
  const T nonzero = total == 0 ? T(1) : total;
  StoreAt(task.results, query * task.values.lines + col, task.dtypes[0],
          sum / (task.flags[kZeroesBlindRows] != 0 ? nonzero : total));
  if (task.flags[kWritesLogTotals] != 0 && col == 0) {
    task.log_totals[query] = BaseOfScores(largest) + log(nonzero);
  }
}

// The keys after this one are hidden from every query up to `end_query`.
template <typename T>
int64_t EndOfSeenKeys(AttentionTask<T> task, int64_t end_query) {
  return task.flags[kSkipsHiddenKeys] != 0 ? Lesser(end_query, task.end_key) : task.end_key;
}

// The values with a line for each key.
Factor ValuesByKey(Factor values, int64_t keys, int64_t* measures) {
  measures[kLineStride] = values.measures[kDepthStride];
  measures[kDepthStride] = values.measures[kLineStride];
  return MakeFactor(values.first, values.form, measures, values.order ^ kDeepOrder, keys);
}

template <typename T, int kRun>
T DotOfLines(Factor a, int64_t a_line, Factor b, int64_t b_line, int64_t depth) {
  T sums[kRun];
  KR_UNROLL
  for (int j = 0; j < kRun; ++j) sums[j] = 0;
  for (int64_t k = 0; k < depth; k += kRun) {
    T x[kRun];
    T y[kRun];
    FetchAlong<T, kRun>(a, SpotOfLine(a, a_line), k, depth, x);
    FetchAlong<T, kRun>(b, SpotOfLine(b, b_line), k, depth, y);
    KR_UNROLL
    for (int j = 0; j < kRun; ++j) sums[j] = MultiplyAdd(x[j], y[j], sums[j]);
  }
  KR_UNROLL
  for (int j = kRun - 1; j > 0; --j) sums[(j - 1) / 2] += sums[j];
  return sums[0];
}

// The threads share out a block of keys to find the scores. Then they form teams, each of which
// weighs its own keys and has a thread for every few of the group's `cols` columns.
template <typename T>
void AttendToOneQuery(AttentionTask<T> task, int cols, local T* shared) {
  constexpr int kRun = kThreads == 1 ? 8 : 4;
  constexpr int kOwn = kThreads == 1 ? kValuesOfLoneThread : kRun;
  constexpr int kBlock = kThreads < 64 ? 64 : kThreads;
  int64_t measures[2];
  const Factor values = ValuesByKey(task.values, task.keys.lines, measures);
  const int members = cols / kOwn;
  const int teams = kThreads / members;
  const int team = KR_THREAD / members;
  const int64_t first_col = task.first_col + KR_THREAD % members * kOwn;
  const int own = kThreads == 1 ? Lesser(kOwn, task.values.lines - first_col) : kOwn;
  T largest = T(-INFINITY);
  T total = 0;
  T totals[kOwn];
  for (int j = 0; j < kOwn; ++j) totals[j] = 0;
  for (int64_t first = task.first_key; first < task.end_key; first += kBlock) {
    const int count = Lesser(kBlock, task.end_key - first);
    KR_BARRIER();
    for (int i = KR_THREAD; i < count; i += kThreads) {
      shared[i] = ScoreOf(
          task, task.first_query, first + i,
          DotOfLines<T, 8>(task.queries, task.first_query, task.keys, first + i, task.width));
    }
    KR_BARRIER();
    const T before = largest;
    for (int i = team; i < count; i += teams) largest = LargerScore(largest, shared[i]);
    const T base = BaseOfScores(largest);
    T sum = 0;
    T sums[kOwn];
    for (int j = 0; j < kOwn; ++j) sums[j] = 0;
    if constexpr (kThreads == 1) {
      for (int i = 0; i < count; ++i) shared[i] = exp(shared[i] - base);
    }
    for (int i = team; i < count; i += teams) {
      const T weight = kThreads == 1 ? shared[i] : exp(shared[i] - base);
      sum += weight;
      for (int from = 0; from < own; from += kRun) {
        T run[kRun];
        FetchAlong<T, kRun>(values, SpotOfLine(values, first + i), first_col + from,
                            task.values.lines, run);
        KR_UNROLL
        for (int j = 0; j < kRun; ++j) sums[from + j] = MultiplyAdd(weight, run[j], sums[from + j]);
      }
    }
    const T shrink = exp(before - base);
    total = total * shrink + sum;
    for (int j = 0; j < kOwn; ++j) totals[j] = totals[j] * shrink + sums[j];
  }
  KR_BARRIER();
  local T* of_teams = shared + kThreads * kOwn;
  for (int j = 0; j < kOwn; ++j) shared[KR_THREAD * kOwn + j] = totals[j];
  of_teams[KR_THREAD] = largest;
  of_teams[kThreads + KR_THREAD] = total;
  KR_BARRIER();
  for (int j = KR_THREAD; j < Lesser(cols, task.values.lines - task.first_col); j += kThreads) {
    T top = T(-INFINITY);
    for (int i = 0; i < teams; ++i) top = LargerScore(top, of_teams[i * members]);
    T sum = 0;
    T weights = 0;
    for (int i = 0; i < teams; ++i) {
      const T shrink = teams == 1 ? T(1) : exp(of_teams[i * members] - BaseOfScores(top));
      sum += shared[i * cols + j] * shrink;
      weights += of_teams[kThreads + i * members] * shrink;
    }
    if (task.end_key - task.first_key == task.keys.lines) {
      FinishAttention(task, task.first_query, task.first_col + j, sum, top, weights);
    } else {
      task.partial[task.first_col + j] = sum;
      if (task.first_col + j == 0) task.partial[task.values.lines] = top;
      if (task.first_col + j == 0) task.partial[task.values.lines + 1] = weights;
    }
  }
}

// `sizes` has the numbers of queries, of the values' columns and of keys, and then a query's width.
// `tile` has how many of the first three a group takes. `operands` are the queries, keys, values,
// mask and bias. kCols is as in the method, or 0 for one query in each group.
template <typename T, int kCols>
void Attend(int64_t group, global char* const* operands, Loops heads, const int64_t* form,
            const int64_t* measures, const int64_t* dtypes, const int64_t* flags,
            const int64_t* sizes, const int64_t* tile, T scale, T fill, global char* results,
            global T* log_totals, global T* partial, local T* shared) {
  const int64_t blocks = (sizes[0] + tile[0] - 1) / tile[0];
  const int64_t parts = (sizes[1] + tile[1] - 1) / tile[1];
  const int64_t slices = Greater((sizes[2] + tile[2] - 1) / tile[2], 1);
  const int64_t slice = group % slices;
  const int64_t block = group / slices / parts;
  const int64_t head = block / blocks;
  int64_t to[5];
  Locate<5>(heads, head, to);
  AttentionTask<T> task;
  const int64_t* orders = flags + kAttentionOrders;
  task.queries = MakeFactor(operands[0] + to[0], form, measures, orders[0], sizes[0]);
  task.keys = MakeFactor(operands[1] + to[1], form, measures + 2, orders[1], sizes[2]);
  task.values = MakeFactor(operands[2] + to[2], form, measures + 4, orders[2], sizes[1]);
  task.width = sizes[3];
  task.mask = operands[3] + to[3];
  task.bias = operands[4] + to[4];
  task.strides = measures + 6;
  task.dtypes = dtypes;
  task.flags = flags;
  task.scale = scale;
  task.fill = fill;
  // The last queries may see the most keys, so they start first.
  task.first_query = (blocks - 1 - block % blocks) * tile[0];
  task.first_col = group / slices % parts * tile[1];
  task.first_key = slice * tile[2];
  task.end_key = Lesser(task.first_key + tile[2], sizes[2]);
  task.results = results + head * sizes[0] * sizes[1] * SizeOf(dtypes[0]);
  task.log_totals = log_totals + head * sizes[0];
  task.partial = partial + ((head * sizes[0] + task.first_query) * slices + slice) * (sizes[1] + 2);
  if constexpr (kCols == 0) {
    AttendToOneQuery(task, tile[1], shared);
  } else if constexpr (kThreads == 1) {
    AttendByPanels(task, Lesser(tile[0], sizes[0] - task.first_query));
  } else {
    AttendBySharedTiles<T, kCols>(task, shared);
  }
}

// Each thread joins the slices of one of `count` results, whose rows have `cols`.
template <typename T>
void JoinAttentionSlices(int64_t group, global const T* partial, const int64_t* dtypes,
                         const int64_t* flags, int64_t count, int64_t cols, int64_t slices,
                         global char* results, global T* log_totals) {
  const int64_t position = group * kThreads + KR_THREAD;
  if (position >= count) return;
  global const T* row = partial + position / cols * slices * (cols + 2);
  T largest = T(-INFINITY);
  for (int64_t i = 0; i < slices; ++i) largest = LargerScore(largest, row[i * (cols + 2) + cols]);
  T sum = 0;
  T total = 0;
  for (int64_t i = 0; i < slices; ++i, row += cols + 2) {
    const T shrink = exp(row[cols] - BaseOfScores(largest));
    sum += row[position % cols] * shrink;
    total += row[cols + 1] * shrink;
  }
  AttentionTask<T> task;
  task.values.lines = cols;
  task.dtypes = dtypes;
  task.flags = flags;
  task.results = results;
  task.log_totals = log_totals;
  FinishAttention(task, position / cols, position % cols, sum, largest, total);
}
