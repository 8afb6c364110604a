// The arithmetic of one pointwise operator. Narrow integers compute in 32 bits and half types in
// float, and are wrapped or rounded when they are stored.

template <typename T>
T NextFloat(T from, T to) {
  using Word = UnsignedOf<T>;
  return BitCast<T, Word>(
      NextAfter<Word>(BitCast<Word, T>(from), BitCast<Word, T>(to), BitCast<Word, T>(T(INFINITY))));
}

// In double, since float would lose its digits near the zeros at negative arguments.
template <typename T>
T LogGamma(T x) {
  return T(lgamma(double(x)));
}

// A half type's neighbour is further away than that of the float in which it computes.
float NextHalf(float from, float to, int dtype) {
  const uint16_t next = NextAfter<uint16_t>(uint16_t(Encode<float>(from, dtype).low),
                                            uint16_t(Encode<float>(to, dtype).low),
                                            dtype == kFloat16 ? 0x7C00 : 0x7F80);
  return Decode<float>(MakeBits(next, 0), dtype);
}

// For an int64 and a uint64, whose bits an int64 holds.
bool CompareMixed(int formula, int64_t x, int64_t y, bool is_x_unsigned, bool is_y_unsigned) {
  const bool is_x_beyond = is_x_unsigned && x < 0;
  const bool is_y_beyond = is_y_unsigned && y < 0;
  const bool equal = x == y && is_x_beyond == is_y_beyond;
  const bool less = is_x_beyond == is_y_beyond ? x < y : is_y_beyond;
  if (formula == kLess || formula == kLessEqual) return less || (equal && formula != kLess);
  return equal == (formula == kEqual);
}

// The table's formula, unless the dtypes in memory matter as well as T. `kFormula` is `formula`, or
// kAnyCheapFormula. The host turns `x > y` into `y < x`.
template <typename T, int kFormula>
T Evaluate(int formula, T x, T y, T z, int result_dtype, int x_dtype, int y_dtype) {
  if constexpr (is_same_v<T, int64_t>) {
    const bool compares =
        formula == kEqual || formula == kNotEqual || formula == kLess || formula == kLessEqual;
    if (compares && (x_dtype == kUInt64 || y_dtype == kUInt64)) {
      return CompareMixed(formula, x, y, x_dtype == kUInt64, y_dtype == kUInt64);
    }
  }
  if constexpr (is_integral_v<T>) {
    if (formula == kBitwiseInvert && result_dtype == kBool) return x ^ 1;
  }
  if constexpr (is_same_v<T, float> && kFormula == kNextAfter) {
    if (SizeOf(result_dtype) == 2) return NextHalf(x, y, result_dtype);
  }
  return Apply<T, kFormula>(formula, x, y, z);
}

Bits OperandBits(int k, const Bits* in, const int64_t* settings, const int64_t* numbers) {
  if ((settings[kNumbersSetting] >> k & 1) == 0) return in[k];
  return MakeBits(numbers[2 * k], numbers[2 * k + 1]);
}

template <typename T>
T DecodeOperand(Bits bits, int dtype, bool is_truth) {
  if constexpr (is_same_v<T, uint32_t>) {
    if (is_truth) return Decode<bool>(bits, dtype);
  }
  return Decode(bits, dtype);
}

template <typename T, int kFormula>
void Compute(const Bits* in, Bits* out, const int64_t* settings, const int64_t* numbers,
             Fault fault) {
  if constexpr (kFormula == kBitsFormula) {
    out[0] = OperandBits(0, in, settings, numbers);
  } else {
    const int64_t* dtypes = settings + kResultSetting;
    T x[3];
    KR_UNROLL
    for (int k = 0; k < 3; ++k) {
      x[k] = DecodeOperand(OperandBits(k, in, settings, numbers), dtypes[1 + k],
                           settings[kTruthSetting] != 0);
    }
    if constexpr (kFormula == kPow && is_integral_v<T> && is_signed_v<T>) {
      if (x[1] < 0) Report(fault, x[1]);
    }
    const T result = Evaluate<T, kFormula>(settings[kFormulaSetting], x[0], x[1], x[2], dtypes[0],
                                           dtypes[1], dtypes[2]);
    out[0] = Encode(result, dtypes[0]);
  }
}
