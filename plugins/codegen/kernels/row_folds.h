// Folding the columns of rows.h's rows. A fold has a value and an extra for each of a team's rows:
// see RowFoldKind. Its order depends only on the walk, and not on where the terms come from.

// For an `x` that is not positive. A processor's compiler can vectorize this, unlike its `exp`.
template <typename T>
T ExpOfNonPositive(T x) {
  if constexpr (is_same_v<T, float> && kThreads == 1) {
    // Masks, since a compiler would not turn a branch around this much arithmetic into vectors.
    const uint32_t is_nonzero = 0 - uint32_t(!(x < -104.0F));
    x = BitCast<float, uint32_t>(BitCast<uint32_t, float>(x) & is_nonzero);
    // The addition leaves the nearest integer in the low bits.
    const float shifted = x * 1.44269504F + 0x1.8p23F;
    const float twos = shifted - 0x1.8p23F;
    const float r = (x - twos * 0.693359375F) + twos * 2.12194440e-4F;
    const float high = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
    const float power = 1 + (r + r * r * (0.5F + r * (1.0F / 6 + r * high)));
    // It is scaled twice, so that a subnormal result is rounded once.
    const uint32_t scale = (BitCast<uint32_t, float>(shifted) + 127 + 64) << 23;
    return power * BitCast<float, uint32_t>(scale & is_nonzero) * 0x1p-64F;
  } else {
    return exp(x);
  }
}

// `exp(x - largest)`, which is 0 and not NaN while every term so far is minus infinity.
template <typename T>
T PowerBelow(T x, T largest) {
  return ExpOfNonPositive(x - (largest < Lowest() ? T(0) : largest));
}

// From the sums of the deviations from a rough mean, and of their squares.
template <typename T>
T SquaredDeviations(T sum, T squares, T count) {
  const T corrected = squares - sum * (sum / count);
  if (squares > Largest()) return squares;
  return corrected < 0 ? T(0) : corrected;
}

// How many folds a processor keeps going at once, for its vectors and their latency.
constexpr int kFoldChains = 32;

// Folds the first `count` elements of a batch that lies along its row.
template <typename T>
T FoldTerms(int operation, const T* terms, int count) {
  T total = FoldIdentity(operation);
  if constexpr (kBatchIsInRegisters) {
    if (count == kRowBatch) {
      KR_UNROLL
      for (int i = 0; i < kRowBatch; ++i) total = FoldPair(operation, total, terms[i]);
    } else {
      KR_UNROLL
      for (int i = 0; i < kRowBatch; ++i) {
        if (i < count) total = FoldPair(operation, total, terms[i]);
      }
    }
  } else {
    int64_t i = 0;
    if constexpr (kThreads == 1) {
      if (count >= kFoldChains) {
        T chains[kFoldChains];
        for (; i < kFoldChains; ++i) chains[i] = terms[i];
        for (; i + kFoldChains <= count; i += kFoldChains) {
          FoldSideBySide<T, kFoldChains>(operation, chains, terms + i);
        }
        FoldSideBySide<T, kFoldChains / 2>(operation, chains, chains + kFoldChains / 2);
        FoldSideBySide<T, kFoldChains / 4>(operation, chains, chains + kFoldChains / 4);
        for (int j = 0; j < kFoldChains / 4; ++j) total = FoldPair(operation, total, chains[j]);
      }
    }
    for (; i < count; ++i) total = FoldPair(operation, total, terms[i]);
  }
  return total;
}

template <typename T, int kCount>
void FoldSideBySide(int operation, T* totals, const T* terms) {
  for (int j = 0; j < kCount; ++j) totals[j] = FoldPair(operation, totals[j], terms[j]);
}

// A NaN beats every number.
template <typename T>
bool BeatsSoFar(int operation, T term, T best) {
  return (best == best) & !(operation == kMaximum ? term <= best : term >= best);
}

template <typename T>
bool IsSameExtreme(T a, T b) {
  return (a == b) | ((a != a) & (b != b));
}

template <typename T, int kKind>
using FoldExtra = conditional_t<kKind == kSearchFold, int64_t, T>;

template <typename T, int kKind>
void StartRowFold(RowWalk walk, int operation, T* values, FoldExtra<T, kKind>* extras) {
  KR_UNROLL_IN_GROUPS
  for (int j = 0; j < RowsToVisit(walk); ++j) {
    values[j] = FoldIdentity(operation);
    if constexpr (kKind == kSearchFold) {
      extras[j] = Largest<int64_t>();
    } else {
      extras[j] = T(0);
    }
  }
}

// Takes in the fold of some later columns.
template <typename T, int kKind>
void MergeRowFold(int operation, T* value, FoldExtra<T, kKind>* extra, T later,
                  FoldExtra<T, kKind> later_extra) {
  if constexpr (kKind == kSearchFold) {
    const bool wins = BeatsSoFar(operation, later, *value) | (*extra == Largest<int64_t>());
    *value = wins ? later : *value;
    *extra = wins ? later_extra : *extra;
  } else if constexpr (kKind == kPowersFold) {
    const T largest = FoldPair(kMaximum, *value, later);
    *extra = *extra * PowerBelow(*value, largest) + later_extra * PowerBelow(later, largest);
    *value = largest;
  } else if (operation == kAdd) {
    AddCompensated(value, extra, later);
  } else {
    *value = FoldPair(operation, *value, later);
  }
}

// The first column of the batch that has that extreme, if any.
template <typename T>
int64_t ColumnOfExtreme(RowWalk walk, RowBatch batch, const T* terms, T extreme) {
  int found = kRowBatch;
  KR_UNROLL_IN_GROUPS
  for (int i = 0; i < batch.count; ++i) {
    const int place = IsSameExtreme(terms[i], extreme) ? i : kRowBatch;
    found = place < found ? place : found;
  }
  if (found >= batch.count) return Largest<int64_t>();
  return ColumnOfRun(walk, batch, found / kRowRun) + found % kRowRun;
}

template <typename T, int kKind>
void FoldBatchAlong(RowWalk walk, RowBatch batch, int operation, const T* terms, T* value,
                    FoldExtra<T, kKind>* extra) {
  const T total = FoldTerms(operation, terms, batch.count);
  if constexpr (kKind == kSearchFold && kBatchIsInRegisters) {
    // Some lane of a warp nearly always finds a new extreme, so one pass keeps its place too.
    T best = terms[0];
    int found = 0;
    KR_UNROLL
    for (int i = 1; i < kRowBatch; ++i) {
      const bool wins = (i < batch.count) & BeatsSoFar(operation, terms[i], best);
      best = wins ? terms[i] : best;
      found = wins ? i : found;
    }
    const int64_t column =
        ColumnOfRun(walk, batch, uint32_t(found) / kRowRun) + uint32_t(found) % kRowRun;
    if (batch.count > 0) MergeRowFold<T, kKind>(operation, value, extra, best, column);
  } else if constexpr (kKind == kSearchFold) {
    // Few batches hold a new extreme, so few are searched.
    if (BeatsSoFar(operation, total, *value) || *extra == Largest<int64_t>()) {
      *value = total;
      *extra = ColumnOfExtreme(walk, batch, terms, total);
    }
  } else if constexpr (kKind == kPowersFold) {
    const int count = kBatchIsInRegisters != 0 ? kRowBatch : batch.count;
    T powers[kRowBatch];
    KR_UNROLL_IN_GROUPS
    for (int i = 0; i < count; ++i) powers[i] = PowerBelow(terms[i], total);
    MergeRowFold<T, kKind>(operation, value, extra, total, FoldTerms(kAdd, powers, batch.count));
  } else {
    MergeRowFold<T, kKind>(operation, value, extra, total, total);
  }
}

template <typename T, int kKind>
void FoldBatchAcross(RowWalk walk, RowBatch batch, int operation, const T* terms, T* values,
                     FoldExtra<T, kKind>* extras) {
  const int width = ElementsToVisit(walk, batch, 0);
  T totals[kRowRun];
  KR_UNROLL_IN_GROUPS
  for (int j = 0; j < width; ++j) totals[j] = FoldIdentity(operation);
  KR_UNROLL_IN_GROUPS
  for (int step = 0; step < RunsToVisit(batch); ++step) {
    if (step >= batch.count) continue;
    KR_UNROLL_IN_GROUPS
    for (int j = 0; j < width; ++j) {
      const T term = terms[step * kRowRun + j];
      if constexpr (kKind == kSearchFold) {
        MergeRowFold<T, kKind>(operation, values + j, extras + j, term,
                               ColumnOfRun(walk, batch, step));
      } else {
        totals[j] = FoldPair(operation, totals[j], term);
      }
    }
  }
  if constexpr (kKind == kTotalFold) {
    KR_UNROLL_IN_GROUPS
    for (int j = 0; j < width; ++j) {
      MergeRowFold<T, kKind>(operation, values + j, extras + j, totals[j], totals[j]);
    }
  }
}

// Folds across the team. If rows are split, the launch of that `pass` leaves each team's share in
// the `slot`, and later launches start from all the shares.
template <typename T, int kKind>
void FinishRowFold(RowWalk walk, int pass, int slot, int operation, T* values,
                   FoldExtra<T, kKind>* extras) {
  using Extra = FoldExtra<T, kKind>;
  const int64_t region = walk.tasks * walk.splits * kRowWidth * kPartialBytes;
  const int64_t first = walk.task * walk.splits * kRowWidth;
  global T* left_values = reinterpret_cast<global T*>(walk.partials + 2 * slot * region) + first;
  global Extra* left_extras =
      reinterpret_cast<global Extra*>(walk.partials + (2 * slot + 1) * region) + first;
  const bool has_shares = walk.phase > pass;
  for (int64_t split = walk.team.lane; has_shares && split < walk.splits;
       split += walk.team.lanes) {
    KR_UNROLL_IN_GROUPS
    for (int j = 0; j < RowsToVisit(walk); ++j) {
      MergeRowFold<T, kKind>(operation, values + j, extras + j, left_values[split * kRowWidth + j],
                             left_extras[split * kRowWidth + j]);
    }
  }
  KR_UNROLL_IN_GROUPS
  for (int j = 0; j < RowsToVisit(walk); ++j) {
    const T own = values[j];
    values[j] = FoldTeam(walk.team, operation, own);
    if constexpr (kKind == kSearchFold) {
      const int64_t column = IsSameExtreme(own, values[j]) ? extras[j] : Largest<int64_t>();
      extras[j] = FoldTeam<int64_t>(walk.team, kMinimum, column);
    } else if constexpr (kKind == kPowersFold) {
      extras[j] = FoldTeam(walk.team, kAdd, extras[j] * PowerBelow(own, values[j]));
    }
    if (walk.phase == pass && walk.team.lane == 0 && walk.width > 0) {
      left_values[walk.split * kRowWidth + j] = values[j];
      left_extras[walk.split * kRowWidth + j] = extras[j];
    }
  }
}
