// Evenly spaced numbers, into a contiguous tensor.

// T is int64_t, which wraps, or a float type. `start_rest` and `step_rest` are what a float32 lacks
// of the true start and step.
template <typename T>
void FillRange(int64_t group, int64_t count, int64_t share, global char* out, int dtype, T start,
               T step, T start_rest, T step_rest) {
  const OwnItems own = ItemsOfThread(group, count, share);
  for (int64_t i = own.first; i < own.end; ++i) {
    if constexpr (is_integral_v<T>) {
      StoreAt(out, i, dtype, T(uint64_t(start) + uint64_t(i) * uint64_t(step)));
    } else if constexpr (is_same_v<T, float>) {
      StoreAt(out, i, dtype, fma(T(i), step, start) + fma(T(i), step_rest, start_rest));
    } else {
      StoreAt(out, i, dtype, start + T(i) * step);
    }
  }
}
