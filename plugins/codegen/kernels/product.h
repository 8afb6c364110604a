// The product of two factors, with a bias and an epilogue: what its methods share, and the simple
// ones. A launch may bring its own `ApplyEpilogue`.

// What one group works on. The *sides* are the tensors that have an element for each result: the
// result itself, the bias, and then what the epilogue reads.
struct ProductTask {
  Factor a;
  Factor b;
  int64_t first_k;
  int64_t end_k;
  int64_t first_row;
  int64_t first_col;
  global char* const* sides;
  const int64_t* strides;  // Four for each side: along `outer`, `inner`, the rows and the columns.
  const int64_t* steps;    // The last of those again if it is 0 or an element's size, or else -1.
  int dtype;               // Of the result and the bias.
  bool has_bias;
  const int64_t* numbers;  // The epilogue's.
  int64_t outer;
  int64_t inner;
};

template <typename T>
void ApplyEpilogue(T value, int dtype, global char* const* places, const int64_t* numbers) {
  Store(places[0], dtype, value);
}

template <typename T>
T AddTerms(T a, T b) {
  if constexpr (is_complex_v<T>) {
    return T(a.real + b.real, a.imag + b.imag);
  } else if constexpr (is_integral_v<T>) {
    return T(UnsignedOf<T>(a) + UnsignedOf<T>(b));
  } else {
    return a + b;
  }
}

template <typename T>
T AddProduct(T a, T b, T sum) {
  if constexpr (is_complex_v<T>) {
    return AddTerms(sum, T(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real));
  } else if constexpr (is_integral_v<T>) {
    return AddTerms(sum, T(UnsignedOf<T>(a) * UnsignedOf<T>(b)));
  } else {
    return MultiplyAdd(a, b, sum);
  }
}

template <typename T, int kSides>
void FinishResult(ProductTask task, int64_t row, int64_t col, T sum) {
  global char* places[kSides];
  KR_UNROLL
  for (int k = 0; k < kSides; ++k) {
    const int64_t* strides = task.strides + 4 * k;
    places[k] = task.sides[k] + task.outer * strides[0] + task.inner * strides[1] +
                row * strides[2] + col * (task.steps[k] >= 0 ? task.steps[k] : strides[3]);
  }
  if (task.has_bias) sum = AddTerms(sum, Load(places[1], task.dtype));
  ApplyEpilogue<T>(sum, task.dtype, places, task.numbers);
}

template <typename T>
T SumPlainly(ProductTask task, int64_t row, int64_t col) {
  const FactorSpot left = SpotOfLine(task.a, row);
  const FactorSpot right = SpotOfLine(task.b, col);
  T total = T(0);
  for (int64_t first = task.first_k; first < task.end_k; first += kTermsAtOnce) {
    T sum = T(0);
    for (int64_t k = first; k < Lesser(first + kTermsAtOnce, task.end_k); ++k) {
      sum = AddProduct(FetchElement(task.a, left, SpotOfStep(task.a, k)),
                       FetchElement(task.b, right, SpotOfStep(task.b, k)), sum);
    }
    total = AddTerms(total, sum);
  }
  return total;
}

// The left factor has a line for each result of a batch, and a step for each slice.
template <typename T>
T SumSlices(ProductTask task, int64_t row, int64_t col) {
  global const T* sums = reinterpret_cast<global const T*>(task.a.first) + row * task.b.lines + col;
  T total = T(0);
  for (int64_t k = 0; k < task.end_k; ++k) {
    total = AddTerms(total, sums[k * task.a.measures[kDepthStride] / int64_t(sizeof(T))]);
  }
  return total;
}

// `sizes` has the rows, the columns and the depth, and `tile` has how many of each a group takes.
// A batch's number splits into `outer` and `inner`, of which there are `inners`, and each slice of
// the depth counts as a further `outer`. `flags` has each factor's order, and whether there is a
// bias. kRows and kRun are as each method says.
template <typename T, int kMethod, int kSides, int kRows, int kRun>
void MultiplyFactors(int64_t group, global const char* a, const int64_t* a_form,
                     const int64_t* a_measures, global const char* b, const int64_t* b_form,
                     const int64_t* b_measures, global const char* scales,
                     global const char* offsets, Loops batches, int64_t count, int64_t inners,
                     const int64_t* sizes, const int64_t* tile, global char* const* sides,
                     const int64_t* strides, const int64_t* steps, int dtype, const int64_t* flags,
                     const int64_t* numbers, local T* shared) {
  constexpr bool kIsFlat = kMethod == kPlainMethod || kMethod == kSlicesMethod;
  // Groups that run at the same time share columns, which are usually the weights.
  const int64_t down = (sizes[0] + tile[0] - 1) / tile[0];
  const int64_t across = (sizes[1] + tile[1] - 1) / tile[1];
  const int64_t position = kIsFlat && kThreads > 1 ? group * kThreads + KR_THREAD : group;
  const int64_t matrix = position / (down * across);
  const int64_t within = position - matrix * down * across;
  const int64_t slice = matrix / count;
  const int64_t batch = matrix - slice * count;
  int64_t to[2];
  Locate<2>(batches, batch, to);
  ProductTask task;
  task.a = MakeFactor(a + to[0], a_form, a_measures, flags[0], sizes[0]);
  task.b = MakeFactor(b + to[1], b_form, b_measures, flags[1], sizes[1]);
  task.b.scales = scales;
  task.b.offsets = offsets;
  task.first_k = slice * tile[2];
  task.end_k = Lesser(task.first_k + tile[2], sizes[2]);
  task.first_row = (kIsFlat ? within / across : within % down) * tile[0];
  task.first_col = (kIsFlat ? within % across : within / down) * tile[1];
  task.sides = sides;
  task.strides = strides;
  task.steps = steps;
  task.dtype = dtype;
  task.has_bias = flags[2] != 0;
  task.numbers = numbers;
  task.outer = batch / inners + slice;
  task.inner = batch % inners;
  const int rows = Lesser(tile[0], sizes[0] - task.first_row);
  const int cols = Lesser(tile[1], sizes[1] - task.first_col);
  if constexpr (kIsFlat) {
    if (slice > 0 && task.first_k >= sizes[2]) return;  // The last group has threads to spare.
    for (int64_t row = task.first_row; row < task.first_row + rows; ++row) {
      for (int64_t col = task.first_col; col < task.first_col + cols; ++col) {
        if constexpr (kMethod == kPlainMethod) {
          FinishResult<T, kSides>(task, row, col, SumPlainly(task, row, col));
        } else {
          FinishResult<T, kSides>(task, row, col, SumSlices(task, row, col));
        }
      }
    }
  } else if constexpr (kThreads > 1 && kMethod == kTiledMethod) {
    MultiplySharedTile<T, kSides, kRows>(task, shared);
  } else if constexpr (kThreads > 1) {
    StreamTogether<T, kSides, kRows, kRun>(task, tile[1], shared);
  } else if constexpr (kMethod == kTiledMethod) {
    MultiplyOwnTile<T, kSides>(task, rows, cols);
  } else {
    StreamAlone<T, kSides, kRows>(task, rows, cols);
  }
}
