// Running sums and products along the middle axis of contiguous `(slabs, length, inner)` elements.
// None starts from an identity, since a complex one would turn infinities into NaNs.

// The fold of what came before, and the `excess` of AddCompensated.
template <typename T>
void CarryOn(int operation, bool has_carry, T* carry, T* excess, T later) {
  if (!has_carry) {
    *carry = later;
    *excess = T(0);
  } else if (operation == kAdd) {
    AddCompensated(carry, excess, later);
  } else {
    *carry = FoldPair(operation, *carry, later);
  }
}

// A team scans `share` elements of a line, which has `chunks` of those. `totals` has a T for each
// chunk: a launch that does not write `out` sets those, and one that does reads their own scan.
template <typename T>
void ScanChunk(Team team, int64_t task, int operation, global const char* in, int in_dtype,
               global char* out, int out_dtype, global T* totals, int64_t lines, int64_t length,
               int64_t out_length, int64_t inner, int64_t chunks, int64_t share) {
  const int64_t chunk = task / lines;
  const int64_t line = task - chunk * lines;
  const int64_t slab = line / inner;
  const int64_t column = line - slab * inner;
  const int64_t end = chunk < chunks ? length : 0;
  const int64_t own_total = line * chunks + chunk;
  bool has_carry = out_dtype != kNoDType && chunk > 0 && chunk < chunks;
  T carry = has_carry ? totals[own_total - 1] : T(0);
  T excess = T(0);
  const bool is_in_order = operation == kMultiply && team.lanes == 1;
  for (int64_t done = 0; done < share; done += team.lanes * kScanRun) {
    const int64_t first = chunk * share + done + team.lane * kScanRun;
    T run[kScanRun];
    KR_UNROLL
    for (int j = 0; j < kScanRun; ++j) {
      const int64_t index = (slab * length + first + j) * inner + column;
      run[j] = first + j < end ? LoadAt(in, index, in_dtype) : T(0);
      if (j > 0) run[j] = FoldPair(operation, run[j - 1], run[j]);
      if (j == 0 && has_carry && is_in_order) run[0] = FoldPair(operation, carry, run[0]);
    }
    if (is_in_order) has_carry = false;
    T total;
    const T earlier = ScanTeam(team, operation, run[kScanRun - 1], &total);
    KR_UNROLL
    for (int j = 0; j < kScanRun; ++j) {
      T value = team.lane > 0 ? FoldPair(operation, earlier, run[j]) : run[j];
      if (has_carry && operation == kAdd) value = Subtract::Of(value, excess);
      if (has_carry) value = FoldPair(operation, carry, value);
      const int64_t index = (slab * out_length + first + j) * inner + column;
      if (out_dtype != kNoDType && first + j < end) StoreAt(out, index, out_dtype, value);
    }
    CarryOn(operation, has_carry, &carry, &excess, total);
    has_carry = true;
  }
  if (out_dtype == kNoDType && team.lane == 0 && chunk < chunks) totals[own_total] = carry;
}

// A group takes `turns` chunks.
template <typename T>
void ScanLines(int64_t group, int operation, global const char* in, int in_dtype, global char* out,
               int out_dtype, global T* totals, int64_t lines, int64_t length, int64_t out_length,
               int64_t inner, int64_t chunks, int64_t share, int lanes, int64_t turns,
               local char* shared) {
  const Team team = MakeTeam(lanes, false, shared);
  int64_t task = group * turns + team.slot;
  do {
    ScanChunk(team, task, operation, in, in_dtype, out, out_dtype, totals, lines, length,
              out_length, inner, chunks, share);
  } while (kThreads == 1 && ++task < Lesser((group + 1) * turns, lines * chunks));
}

// For a processor, where lines lie side by side. A group takes `kScanWidth` of them.
template <typename T>
void ScanSideBySide(int64_t group, int operation, global const char* in, int in_dtype,
                    global char* out, int out_dtype, int64_t length, int64_t out_length,
                    int64_t inner) {
  const int64_t blocks = (inner + kScanWidth - 1) / kScanWidth;
  const int64_t slab = group / blocks;
  const int64_t first = group % blocks * kScanWidth;
  const int64_t width = Lesser(inner - first, kScanWidth);
  T carries[kScanWidth];
  T excesses[kScanWidth];
  for (int64_t i = 0; i < length; ++i) {
    for (int64_t j = 0; j < width; ++j) {
      const T term = LoadAt(in, (slab * length + i) * inner + first + j, in_dtype);
      CarryOn(operation, i > 0, carries + j, excesses + j, term);
      StoreAt(out, (slab * out_length + i) * inner + first + j, out_dtype, carries[j]);
    }
  }
}
