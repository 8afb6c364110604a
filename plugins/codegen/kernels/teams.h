// Folding a value across a *team*: a power of two of a group's threads, which are its *lanes*.
//
// Every thread of the group has to make the same calls, since they may wait at barriers. An
// `operation` is kAdd, kMultiply, kMaximum or kMinimum, and T has at least 32 bits. The order of
// the operands depends only on the team's shape and on the dialect.

struct Team {
  int lane;
  int lanes;
  int slot;  // Which of the group's `kThreads / lanes` teams it is.
  int step;  // How many threads apart its lanes are.
  local char* shared;
};

// `shared` has kTeamBytesPerThread for each thread. A team's lanes are neighbours, unless teams are
// interleaved: then the same lanes of neighbouring teams are.
Team MakeTeam(int lanes, bool is_interleaved, local char* shared) {
  if (kThreads == 1) lanes = 1;
  const int thread = KR_THREAD;
  const int step = is_interleaved ? kThreads / lanes : 1;
  const Team team = {thread / step & (lanes - 1), lanes,
                     is_interleaved ? thread & (step - 1) : thread / lanes, step, shared};
  return team;
}

template <typename T>
T FoldIdentity(int operation) {
  if constexpr (is_floating_point_v<T>) {
    if (operation == kMaximum) return T(-INFINITY);
    if (operation == kMinimum) return T(INFINITY);
  } else if constexpr (is_integral_v<T>) {
    if (operation == kMaximum) return Lowest();
    if (operation == kMinimum) return Largest();
  }
  return T(operation == kMultiply ? 1 : 0);
}

// Integers wrap, and a NaN is both the largest and the smallest.
template <typename T>
T FoldPair(int operation, T a, T b) {
  if constexpr (!is_complex_v<T>) {
    if (operation == kMaximum) return (a > b) | (a != a) ? a : b;
    if (operation == kMinimum) return (a < b) | (a != a) ? a : b;
  }
  return operation == kMultiply ? Multiply::Of(a, b) : Add::Of(a, b);
}

// Kahan's sum. `excess` starts as 0, and is how much too large rounding has made `sum`.
template <typename T>
void AddCompensated(T* sum, T* excess, T term) {
  if constexpr (is_complex_v<T>) {
    AddCompensated<PartOf<T>>(&sum->real, &excess->real, term.real);
    AddCompensated<PartOf<T>>(&sum->imag, &excess->imag, term.imag);
  } else if constexpr (is_integral_v<T>) {
    *sum = Add::Of(*sum, term);
  } else {
    const T corrected = term - *excess;
    const T next = *sum + corrected;
    const T error = (next - *sum) - corrected;
    *excess = fabs(error) <= Largest() ? error : T(0);
    *sum = next;
  }
}

// What the thread at that place in this one's warp passed.
template <typename T>
T FromWarpLane(T value, int place) {
  union {
    T value;
    uint32_t words[sizeof(T) / 4];
  } both;
  both.value = value;
  constexpr int kWords = sizeof(T) / 4;
  KR_UNROLL
  for (int i = 0; i < kWords; ++i) both.words[i] = KR_SHUFFLE(both.words[i], place);
  return both.value;
}

// Lanes first meet in squads: their warps, or else this many through shared memory.
constexpr int kSquadLanes = kWarp > 1 ? kWarp : 16;

// The two halves of the shared memory take turns, so no barrier is needed after a last read.
template <typename T>
local T* TeamCells(Team team, int which) {
  return reinterpret_cast<local T*>(team.shared + which * kThreads * (kTeamBytesPerThread / 2));
}

// `count` is at least 1.
template <typename T>
T FoldCells(int operation, local const T* cells, int count, int stride) {
  T total = cells[0];
  for (int i = 1; i < count; ++i) total = FoldPair(operation, total, cells[i * stride]);
  return total;
}

// Gives each lane the fold of all the lanes' values.
template <typename T>
T FoldTeam(Team team, int operation, T value) {
  if constexpr (kThreads > 1) {
    const int thread = KR_THREAD;
    const int leader = thread - team.lane * team.step;
    local T* squads = TeamCells(team, 1);
    if constexpr (kWarp > 1) {
      const int span = team.lanes * team.step;
      KR_UNROLL
      for (int bit = 1; bit < kWarp; bit *= 2) {
        if (bit < team.step || bit >= span) continue;
        const T other = FromWarpLane(value, (thread ^ bit) & (kWarp - 1));
        const bool is_later = (thread & bit) != 0;
        value = FoldPair(operation, is_later ? other : value, is_later ? value : other);
      }
      const int stride = team.step > kWarp ? team.step : kWarp;
      if (span <= stride) return value;
      KR_BARRIER();
      squads[thread] = value;
      KR_BARRIER();
      return FoldCells(operation, squads + leader, span / stride, stride);
    } else {
      const int count = team.lanes < kSquadLanes ? team.lanes : kSquadLanes;
      local T* cells = TeamCells(team, 0);
      cells[thread] = value;
      KR_BARRIER();
      if (team.lane < count) {
        squads[thread] =
            FoldCells(operation, cells + thread, team.lanes / count, count * team.step);
      }
      KR_BARRIER();
      return FoldCells(operation, squads + leader, count, team.step);
    }
  } else {
    return value;
  }
}

// Gives each lane but the first the fold of the earlier lanes' values, and sets `total` to that of
// all. The teams must not be interleaved.
template <typename T>
T ScanTeam(Team team, int operation, T value, T* total) {
  if constexpr (kThreads > 1) {
    const int thread = KR_THREAD;
    const int size = team.lanes < kSquadLanes ? team.lanes : kSquadLanes;
    const int place = team.lane & (size - 1);
    T before = value;
    if constexpr (kWarp > 1) {
      for (int distance = 1; distance < size; distance *= 2) {
        const T earlier = FromWarpLane(value, (thread - distance) & (kWarp - 1));
        if (place >= distance) value = FoldPair(operation, earlier, value);
      }
      before = FromWarpLane(value, (thread - 1) & (kWarp - 1));
      KR_BARRIER();
    } else {
      local T* cells = TeamCells(team, 0);
      cells[thread] = value;
      KR_BARRIER();
      if (place > 0) {
        before = FoldCells(operation, cells + (thread - place), place, 1);
        value = FoldPair(operation, before, value);
      }
    }
    local T* squads = TeamCells(team, 1) + (thread - team.lane);
    const int squad = team.lane / size;
    if (place == size - 1) squads[squad] = value;
    KR_BARRIER();
    *total = FoldCells(operation, squads, team.lanes / size, 1);
    if (squad == 0) return before;
    const T earlier_squads = FoldCells(operation, squads, squad, 1);
    return place > 0 ? FoldPair(operation, earlier_squads, before) : earlier_squads;
  } else {
    *total = value;
    return value;
  }
}
