// Moving elements of any dtype between memory and a kernel's type T.
//
// In a specialized kernel each dtype and size is a constant, so only one case of a switch is left.

// An element, or a pack of them, in registers. The bits above an element are unspecified, except
// where a function says otherwise.
struct alignas(16) Bits {
  uint64_t low;
  uint64_t high;
};

Bits MakeBits(uint64_t low, uint64_t high) {
  const Bits bits = {low, high};
  return bits;
}

int SizeOf(int dtype) {
  if (dtype == kBool || dtype == kInt8 || dtype == kUInt8 || dtype >= kFloat8E4M3FN) return 1;
  if (dtype == kInt16 || dtype == kUInt16 || dtype == kFloat16 || dtype == kBFloat16) return 2;
  if (dtype == kInt32 || dtype == kUInt32 || dtype == kFloat32) return 4;
  return dtype == kComplex128 ? 16 : 8;
}

// One access, of 1 to 16 bytes, at an address that is a multiple of that. With 0 there is none.
Bits Read(global const char* address, int nbytes) {
  if (nbytes == 4) return MakeBits(*reinterpret_cast<global const uint32_t*>(address), 0);
  if (nbytes == 8) return MakeBits(*reinterpret_cast<global const uint64_t*>(address), 0);
  if (nbytes == 2) return MakeBits(*reinterpret_cast<global const uint16_t*>(address), 0);
  if (nbytes == 1) return MakeBits(*reinterpret_cast<global const uint8_t*>(address), 0);
  if (nbytes == 16) return *reinterpret_cast<global const Bits*>(address);
  return MakeBits(0, 0);
}

void Write(global char* address, int nbytes, Bits bits) {
  if (nbytes == 4) *reinterpret_cast<global uint32_t*>(address) = uint32_t(bits.low);
  if (nbytes == 8) *reinterpret_cast<global uint64_t*>(address) = bits.low;
  if (nbytes == 2) *reinterpret_cast<global uint16_t*>(address) = uint16_t(bits.low);
  if (nbytes == 1) *reinterpret_cast<global uint8_t*>(address) = uint8_t(bits.low);
  if (nbytes == 16) *reinterpret_cast<global Bits*>(address) = bits;
}

// Brings one element of a pack to the front.
Bits Extract(Bits pack, int index, int size) {
  const int offset = index * size;
  return MakeBits((offset < 8 ? pack.low : pack.high) >> (offset % 8 * 8), pack.high);
}

// Into a pack that started as zeros.
Bits Insert(Bits pack, int index, int size, Bits element) {
  if (size == 16) return element;
  const int offset = index * size;
  const uint64_t shifted = (element.low & ~uint64_t(0) >> (64 - 8 * size)) << (offset % 8 * 8);
  return MakeBits(pack.low | (offset < 8 ? shifted : 0), pack.high | (offset < 8 ? 0 : shifted));
}

// Any dtype that is not float64 or complex128 as its own value, and 0 for kNoDType.
template <typename T>
T DecodeNarrow(Bits bits, int dtype) {
  const uint32_t word = uint32_t(bits.low);
  // clang-format off
  switch (dtype) {
    case kBool: return Convert<T, int32_t>(uint8_t(word) != 0);
    case kInt8: return Convert<T, int32_t>(int8_t(word));
    case kInt16: return Convert<T, int32_t>(int16_t(word));
    case kInt32: return Convert<T, int32_t>(int32_t(word));
    case kInt64: return Convert<T, int64_t>(int64_t(bits.low));
    case kUInt8: return Convert<T, int32_t>(uint8_t(word));
    case kUInt16: return Convert<T, int32_t>(uint16_t(word));
    case kUInt32: return Convert<T, uint32_t>(word);
    case kUInt64: return Convert<T, uint64_t>(bits.low);
    case kFloat16: return Convert<T, float>(FromHalf(uint16_t(word)));
    case kBFloat16: return Convert<T, float>(FromBFloat16(uint16_t(word)));
    case kFloat32: return Convert<T, float>(BitCast<float, uint32_t>(word));
    case kComplex64: return Convert<T, Complex<float>>(BitCast<Complex<float>, uint64_t>(bits.low));
    case kFloat8E4M3FN: return Convert<T, float>(FromSmallFloat<4, 3, false>(word));
    case kFloat8E5M2: return Convert<T, float>(FromSmallFloat<5, 2, true>(word));
    default: return T(0);
  }
  // clang-format on
}

template <typename T>
T Decode(Bits bits, int dtype) {
  if constexpr (kHasFloat64) {
    const double real = BitCast<double, uint64_t>(bits.low);
    const double imag = BitCast<double, uint64_t>(bits.high);
    if (dtype == kFloat64) return Convert<T, double>(real);
    if (dtype == kComplex128) return Convert<T, Complex<double>>(Complex<double>(real, imag));
  }
  return DecodeNarrow(bits, dtype);
}

// The bits above the element are zero.
template <typename T>
uint64_t EncodeNarrow(T value, int dtype) {
  // clang-format off
  switch (dtype) {
    case kBool: return Convert<bool, T>(value);
    case kInt8: return uint8_t(Convert<int8_t, T>(value));
    case kInt16: return uint16_t(Convert<int16_t, T>(value));
    case kInt32: return uint32_t(Convert<int32_t, T>(value));
    case kInt64: return uint64_t(Convert<int64_t, T>(value));
    case kUInt8: return Convert<uint8_t, T>(value);
    case kUInt16: return Convert<uint16_t, T>(value);
    case kUInt32: return Convert<uint32_t, T>(value);
    case kUInt64: return Convert<uint64_t, T>(value);
    case kFloat32: return BitCast<uint32_t, float>(Convert<float, T>(value));
    case kComplex64: return BitCast<uint64_t, Complex<float>>(Convert<Complex<float>, T>(value));
    default: break;
  }
  // clang-format on
  const float odd = RoundToOdd(value);
  if (dtype == kFloat16) return ToHalf(odd);
  if (dtype == kBFloat16) return ToBFloat16(odd);
  return dtype == kFloat8E5M2 ? ToSmallFloat<5, 2, true>(odd) : ToSmallFloat<4, 3, false>(odd);
}

template <typename T>
Bits Encode(T value, int dtype) {
  if constexpr (kHasFloat64) {
    if (dtype == kFloat64 || dtype == kComplex128) {
      const Complex<double> z = Convert<Complex<double>, T>(value);
      return MakeBits(BitCast<uint64_t, double>(z.real), BitCast<uint64_t, double>(z.imag));
    }
  }
  return MakeBits(EncodeNarrow(value, dtype), 0);
}

template <typename T>
T Load(global const char* address, int dtype) {
  return Decode(Read(address, SizeOf(dtype)), dtype);
}

template <typename T>
void Store(global char* address, int dtype, T value) {
  Write(address, SizeOf(dtype), Encode(value, dtype));
}

// These two are for contiguous tensors.
template <typename T>
T LoadAt(global const char* first, int64_t index, int dtype) {
  return Load(first + index * SizeOf(dtype), dtype);
}

template <typename T>
void StoreAt(global char* first, int64_t index, int dtype, T value) {
  Store(first + index * SizeOf(dtype), dtype, value);
}
