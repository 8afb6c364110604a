// Writes the weights of a factor of codes. Each thread takes `share` runs of kRun.
template <int kRun>
void DequantizeCodes(int64_t group, global const char* codes, const int64_t* form,
                     const int64_t* measures, global const char* scales, global const char* offsets,
                     global char* result, int dtype, int64_t count, int64_t share) {
  Factor f = MakeFactor(codes, form, measures, kDeepOrder, 1);
  f.scales = scales;
  f.offsets = offsets;
  const int64_t first = (group * kThreads + KR_THREAD) * share * kRun;
  for (int64_t k = first; k < Lesser(first + share * kRun, count); k += kRun) {
    float weights[kRun];
    if constexpr (kRun > 1) {
      FetchCodes<float, kRun>(f, k, weights);
    } else {
      weights[0] = FetchElement<float>(f, SpotOfLine(f, 0), SpotOfStep(f, k));
    }
    KR_UNROLL
    for (int j = 0; j < kRun; ++j) StoreAt<float>(result, k + j, dtype, weights[j]);
  }
}
