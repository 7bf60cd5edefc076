// Vectors of LANES floats, and the few operations that differ between instruction sets.

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };
struct Byte { uint8_t bits; };  // e4m3
struct BFloatPair { BFloat values[2]; };

template <class To, class From>
INLINE To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Vector>
INLINE Vector read(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

INLINE void store(float* address, Floats value) { std::memcpy(address, &value, sizeof value); }
INLINE Floats select(Ints mask, Floats yes, Floats no) {
  return Floats((mask & Ints(yes)) | (~mask & Ints(no)));
}

INLINE Words load_16_bits(const void* address) {
#if LANES == 16
  return Words(_mm512_cvtepu16_epi32(read<__m256i>(address)));
#elif LANES == 8
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(address)));
#else
  typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
  return __builtin_convertvector(read<Shorts>(address), Words);
#endif
}

#if LANES == 16
INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE Floats load(const Half* address) { return _mm512_cvtph_ps(read<__m256i>(address)); }
#elif LANES == 8
INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE float largest(Floats x) {
  __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  half = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return std::max(half[0], half[1]);
}
INLINE Floats load(const Half* address) { return _mm256_cvtph_ps(read<__m128i>(address)); }
#else
INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__FP_FAST_FMAF)
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
#else
  return a * b + c;
#endif
}
INLINE Floats larger(Floats a, Floats b) { return select(a > b, a, b); }
INLINE float largest(Floats x) { return std::max(std::max(x[0], x[1]), std::max(x[2], x[3])); }
#if defined(__aarch64__)
INLINE Floats load(const Half* address) { return vcvt_f32_f16(read<float16x4_t>(address)); }
#else
// Multiplying by 2^112 moves the exponent to fp32's bias, and normalises subnormals on the way.
INLINE Floats load(const Half* address) {
  const Words half = load_16_bits(address);
  const Floats magnitude = Floats((half & 0x7fff) << 13) * 0x1p112f;
  const Words not_finite = Words((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return Floats(Words(magnitude) | not_finite | (half & 0x8000) << 16);
}
#endif
#endif

INLINE Floats load(const float* address) { return read<Floats>(address); }
INLINE Floats load(const BFloat* address) { return Floats(load_16_bits(address) << 16); }

// An e4m3 value's bits, moved up under the sign, are those of an fp16 that is 256 times smaller.
INLINE Floats load(const Byte* address) {
  typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
#if LANES == 16
  Shorts halves = Shorts(_mm256_cvtepi8_epi16(read<__m128i>(address)));
#elif LANES == 8
  Shorts halves = Shorts(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(address))));
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  Shorts halves = __builtin_convertvector(read<Bytes>(address), Shorts);
#endif
  halves = halves * 128 & ~0x4000;
  halves |= (halves + 0x80) & 0x4000;  // only NaN carries, and so stays NaN
  return load(reinterpret_cast<const Half*>(&halves)) * 256.0f;
}

// A vector's lanes as pairs of bf16 or of int16, or as four bytes.
struct BFloatPairs { Ints bits; };
struct ShortPairs { Ints bits; };
struct VnniShortPairs { Ints bits; };
struct ByteQuads { Ints bits; };

// `accumulate` is sum += a * b, where the products within a lane are added. Of ByteQuads, a's are
// signed and b's unsigned. Those and VnniShortPairs need VNNI, and BFloatPairs AVX-512 BF16.
// A tile's sums fill the registers, and only assembly keeps the compiler from moving and spilling them.
#if LANES > 4
INLINE void accumulate(Floats& sum, Floats a, Floats b) {
  Floats own = sum;  // an operand that is in an array keeps the whole array in memory
  asm("vfmadd231ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
  sum = own;
}
INLINE void accumulate(Ints& sum, ShortPairs a, ShortPairs b) {
  Ints own = sum, products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
      : "+v"(own), "=&v"(products)
      : "v"(a.bits), "v"(b.bits));
  sum = own;
}
INLINE void accumulate(Ints& sum, VnniShortPairs a, VnniShortPairs b) {
  Ints own = sum;
#if LANES == 16
  asm volatile("vpdpwssd %1, %2, %0" : "+v"(own) : "v"(a.bits), "v"(b.bits));
#else
  asm volatile("%{vex%} vpdpwssd %1, %2, %0" : "+x"(own) : "x"(a.bits), "x"(b.bits));
#endif
  sum = own;
}
INLINE void accumulate(Ints& sum, ByteQuads a, ByteQuads b) {
  Ints own = sum;
#if LANES == 16
  asm volatile("vpdpbusd %1, %2, %0" : "+v"(own) : "v"(a.bits), "v"(b.bits));
#else
  asm volatile("%{vex%} vpdpbusd %1, %2, %0" : "+x"(own) : "x"(a.bits), "x"(b.bits));
#endif
  sum = own;
}
#else
INLINE void accumulate(Floats& sum, Floats a, Floats b) { sum = multiply_add(a, b, sum); }
INLINE void accumulate(Ints& sum, ShortPairs a, ShortPairs b) {
#if defined(__aarch64__)
  const int16x8_t x = int16x8_t(a.bits), y = int16x8_t(b.bits);
  sum += Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  const auto low = [](Ints pairs) { return Ints(Words(pairs) << 16) >> 16; };
  sum += low(a.bits) * low(b.bits) + (a.bits >> 16) * (b.bits >> 16);
#endif
}
#endif

#if LANES == 16
INLINE void accumulate(Floats& sum, BFloatPairs a, BFloatPairs b) {
  Floats own = sum;
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(a.bits), "v"(b.bits));
  sum = own;
}

// The values of `first` and then those of `second`.
INLINE Ints to_bfloats(Floats first, Floats second) {
  Ints both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}
#endif

// Hides from the compiler that the result equals `x`, so that each gets a register of its own.
template <class Vector>
INLINE Vector own_copy(Vector x) {
#if LANES > 4
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// The four bytes of `x`, whatever they mean, in every lane.
template <class Vector>
INLINE Vector broadcast(float x) {
  if constexpr (std::is_same_v<Vector, Floats>) {
    return splat(x);
  } else {
    return Vector{Ints(splat(x))};
  }
}

// Each byte, which is below 16, replaced by that entry of a table.
INLINE Ints look_up(const uint8_t (&table)[16], Ints bytes) {
#if LANES == 16
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(bytes)));
#elif LANES == 8
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(bytes)));
#elif defined(__aarch64__)
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(bytes)));
#else
  uint8_t each[sizeof bytes];
  std::memcpy(each, &bytes, sizeof bytes);
  for (uint8_t& byte : each) byte = table[byte];
  return read<Ints>(each);
#endif
}

INLINE Ints load(const uint8_t* address) {
#if LANES == 16
  return Ints(_mm512_cvtepu8_epi32(read<__m128i>(address)));
#elif LANES == 8
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(address))));
#else
  return Ints{address[0], address[1], address[2], address[3]};
#endif
}

// Combines all lanes with `function`, halving their number in each step.
template <class Function>
INLINE int32_t fold(Ints x, Function function) {
  typedef int32_t Four __attribute__((vector_size(16)));
#if LANES == 16
  typedef int32_t Eight __attribute__((vector_size(32)));
  const __m512i all = __m512i(x);
  const auto half = function(bits_as<Eight>(_mm512_castsi512_si256(all)),
                             bits_as<Eight>(_mm512_extracti64x4_epi64(all, 1)));
#elif LANES == 8
  const Ints half = x;
#endif
#if LANES > 4
  Four four = function(Four(_mm256_castsi256_si128(__m256i(half))),
                       Four(_mm256_extracti128_si256(__m256i(half), 1)));
#else
  Four four = x;
#endif
  four = function(four, Four{four[2], four[3], four[0], four[1]});
  return function(four, Four{four[1], four[0], four[3], four[2]})[0];
}

// Only the first `count` lanes, which may be none, are read or written. The others load as zero.
#if LANES == 16
INLINE __mmask16 first_lanes(int64_t count) { return (1u << std::max<int64_t>(count, 0)) - 1; }
#endif

INLINE Floats load_up_to(const float* address, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(address);
#if LANES == 16
  return _mm512_maskz_loadu_ps(first_lanes(count), address);
#else
  Floats value{};
  if (count > 0) std::memcpy(&value, address, 4 * count);
  return value;
#endif
}

INLINE void store_up_to(float* address, Floats value, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(address, value);
#if LANES == 16
  _mm512_mask_storeu_ps(address, first_lanes(count), value);
#else
  if (count > 0) std::memcpy(address, &value, 4 * count);
#endif
}

// Stores each lane as a narrower integer, which must hold it.
template <class Integer>
INLINE void store_narrowed(Integer* address, Ints values) {
  typedef Integer Narrowed __attribute__((vector_size(LANES * sizeof(Integer))));
  Narrowed narrowed = __builtin_convertvector(values, Narrowed);
#if LANES == 16
  if constexpr (sizeof(Integer) == 1) narrowed = Narrowed(_mm512_cvtepi32_epi8(__m512i(values)));
#endif
  std::memcpy(address, &narrowed, sizeof narrowed);
}

// Ties go to even. For magnitudes below 2^22.
INLINE Ints nearest(Floats x) { return Ints(Words(x + 0x1.8p23f) - Words(splat(0x1.8p23f))); }

INLINE float sum(Floats x) {
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += x[lane];
  return total;
}

// Not finite if any value is not: as integers, such magnitudes are the largest.
INLINE float largest_magnitude(const float* values, int64_t count) {
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks{};
  for (int64_t i = 0; i < count; i += kLanes) {
    peaks = most(peaks, Ints(load_up_to(values + i, count - i)) & 0x7fffffff);
  }
  return bits_as<float>(fold(peaks, most));
}

INLINE float widen(float x) { return x; }
INLINE float widen(BFloat x) { return bits_as<float>(uint32_t(x.bits) << 16); }
INLINE float widen(Half x) {
  const float magnitude = bits_as<float>(uint32_t(x.bits & 0x7fff) << 13) * 0x1p112f;
  if ((x.bits & 0x7c00) == 0x7c00) return NAN;
  return x.bits & 0x8000 ? -magnitude : magnitude;
}

INLINE float widen(Byte x) {
  if ((x.bits & 0x7f) == 0x7f) return NAN;
  return widen(Half{uint16_t((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)}) * 256.0f;
}

// Narrowing rounds to nearest, ties to even. fp16 and e4m3 saturate: one infinity would poison a
// sequence.
INLINE void narrow(float* to, float x) { *to = x; }
INLINE void narrow(BFloat* to, float x) {
  const uint32_t word = bits_as<uint32_t>(x);
  to->bits = uint16_t((word + 0x7fff + (word >> 16 & 1)) >> 16);
}
INLINE void narrow(Half* to, float x) {
  const float magnitude = std::min(std::fabs(x), 65504.0f);
#if LANES > 4
  const uint32_t half = _cvtss_sh(magnitude, _MM_FROUND_TO_NEAREST_INT);
#else
  const uint32_t word = bits_as<uint32_t>(magnitude);
  // Adding 0.5 leaves a subnormal's rounded mantissa in the low bits.
  const uint32_t half = magnitude < 0x1p-14f
                            ? bits_as<uint32_t>(magnitude + 0.5f) - bits_as<uint32_t>(0.5f)
                            : (word - (112u << 23) + 0xfff + (word >> 13 & 1)) >> 13;
#endif
  to->bits = uint16_t(half | (bits_as<uint32_t>(x) >> 16 & 0x8000));
}
INLINE void narrow(Byte* to, float x) {
  const float magnitude = std::min(448.0f, std::fabs(x));
  const uint32_t word = bits_as<uint32_t>(magnitude);
  const uint32_t byte = magnitude < 0x1p-6f
                            ? bits_as<uint32_t>(magnitude + 0x1p14f) - bits_as<uint32_t>(0x1p14f)
                            : (word - (120u << 23) + 0x7ffff + (word >> 20 & 1)) >> 20;
  to->bits = uint8_t((x == x ? byte : 0x7f) | (bits_as<uint32_t>(x) >> 24 & 0x80));
}

// Narrows `count` values, and stores them `stride` elements apart.
template <class Element>
INLINE void narrow_all(Element* to, int64_t stride, const float* from, int64_t count) {
  int64_t i = 0;
#if LANES > 4
  if constexpr (std::is_same_v<Element, Half>) {
    for (; i + 8 <= count; i += 8) {
      const __m256 limit = _mm256_set1_ps(65504.0f), x = _mm256_loadu_ps(from + i);
      const __m128i halves = _mm256_cvtps_ph(_mm256_min_ps(limit, _mm256_max_ps(-limit, x)), 0);
      if (stride == 1) {
        std::memcpy(to + i, &halves, sizeof halves);
      } else {
        UNROLL for (int lane = 0; lane < 8; ++lane) to[(i + lane) * stride].bits = __v8hu(halves)[lane];
      }
    }
  }
#endif
  for (; i < count; ++i) narrow(to + i * stride, from[i]);
}

// e^x to fp32 rounding for x up to 80. Below -60 it is exactly 0, which masks rely on and which
// keeps slow subnormals out of later products.
// It takes several vectors at once, as each alone is one long chain of dependent operations.
template <int Count>
INLINE void exponentiate(Floats (&x)[Count]) {
  const Floats rounder = splat(0x1.8p23f);
  Floats rest[Count], series[Count];
  UNROLL for (int i = 0; i < Count; ++i) {
    const Floats bounded = larger(splat(-61.0f), x[i]);
    const Floats shifted = multiply_add(bounded, splat(1.44269504f), rounder);
    const Floats power = shifted - rounder;
    rest[i] = multiply_add(power, splat(-0.693359375f), bounded);  // ln 2, in two parts
    rest[i] = multiply_add(power, splat(2.12194440e-4f), rest[i]);
    x[i] = select(x[i] < -60.0f, Floats{}, Floats((Words(shifted) + 127) << 23));
    series[i] = splat(1.0f / 5040);
  }
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    UNROLL for (int i = 0; i < Count; ++i) series[i] = multiply_add(series[i], rest[i], splat(term));
  }
  UNROLL for (int i = 0; i < Count; ++i) x[i] *= series[i];
}

INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentiate(one);
  return one[0];
}

// x * sigmoid(of)
INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (1.0f + exponential(-larger(splat(-80.0f), of)));
}

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Calls function with a null pointer whose type is the element type.
template <class Function>
INLINE void with_type(Type type, Function function) {
  if (type == Type::float32) function(static_cast<float*>(nullptr));
  if (type == Type::float16) function(static_cast<Half*>(nullptr));
  if (type == Type::bfloat16) function(static_cast<BFloat*>(nullptr));
}

template <class Function>
INLINE void with_type_or_fp8(Type type, Function function) {
  if (type == Type::float8) function(static_cast<Byte*>(nullptr));
  with_type(type, function);
}

// Calls function with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Function>
INLINE void with_constant(int64_t count, Function function) {
  if (count == Most) {
    function(std::integral_constant<int, Most>());
  } else if constexpr (Most > 1) {
    with_constant<Most - 1>(count, function);
  }
}

template <class Function>
void parallel(int64_t tasks, const Function& function) {
  struct Call {
    static void task(const void* context, int64_t task, int thread) {
      (*static_cast<const Function*>(context))(task, thread);
    }
  };
  run_tasks(tasks, Call::task, &function);
}

// Calls function(row) for each row, in tasks large enough to be worth sharing.
template <class Function>
void for_rows(int64_t rows, const Function& function) {
  constexpr int64_t kTaskRows = 8;
  parallel(divide_up(rows, kTaskRows), [&](int64_t task, int) {
    const int64_t end = std::min(rows, (task + 1) * kTaskRows);
    for (int64_t row = task * kTaskRows; row < end; ++row) function(row);
  });
}

// At least `count` floats from `storage`, aligned to a cache line. It only ever grows.
float* scratch(std::vector<float>& storage, int64_t count) {
  if (int64_t(storage.size()) < count + 16) storage.resize(count + 16);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(storage.data()), 64));
}
