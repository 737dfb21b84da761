// The processor's SIMD vectors, and the functions on them that the machine's instructions use.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__) || defined(TILE_MODEL)
#define WIDTH 16
#elif defined(__AVX__)
#define WIDTH 8
#else
#define WIDTH 4
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * WIDTH), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * WIDTH), may_alias));
typedef uint32_t Unsigned __attribute__((vector_size(4 * WIDTH)));

// SLEEF, which is part of libtorch, has the functions that torch's own kernels call.
#define JOIN(name, width) Sleef_##name##f##width##_u10
#define NAMED(name, width) JOIN(name, width)
#define MATH(name) NAMED(name, WIDTH)
extern "C" {
Vector MATH(exp)(Vector), MATH(expm1)(Vector), MATH(log)(Vector), MATH(log1p)(Vector);
Vector MATH(sin)(Vector), MATH(cos)(Vector), MATH(tan)(Vector), MATH(erf)(Vector);
Vector MATH(asin)(Vector), MATH(acos)(Vector);
Vector MATH(atan2)(Vector, Vector), MATH(pow)(Vector, Vector);
}

namespace {

// While this exists, its thread treats subnormal floats as zero, since many processors take a
// hundred times as long on them. Create it inside a parallel region: a thread that OpenMP starts
// would otherwise inherit the mode, and keep it.
class FlushSubnormals {
#if defined(__x86_64__)
  static constexpr uint32_t FLUSH = 0x8040;  // MXCSR's "flush to zero" and "denormals are zero".
  static uint32_t read() {
    uint32_t mode;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(uint32_t mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }
#elif defined(__aarch64__)
  static constexpr uint64_t FLUSH = 1 << 24;  // FPCR's FZ.
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
  static constexpr int FLUSH = 0;
  static int read() { return 0; }
  static void write(int) {}
#endif
  const decltype(read()) before = read();
  bool is_change() const { return (before & FLUSH) != FLUSH; }

 public:
  FlushSubnormals() {
    if (is_change()) write(before | FLUSH);
  }
  ~FlushSubnormals() {
    if (is_change()) write(before);
  }
};

INLINE Vector splat(float value) { return value - Vector{}; }
INLINE Vector absolute(Vector a) { return (Vector)((Bits)a & 0x7fffffff); }
INLINE Vector to_float(Bits mask) { return (Vector)(mask & (Bits)splat(1)); }
INLINE Vector larger(Vector a, Vector b) { return (a > b) | (a != a) ? a : b; }
INLINE Vector smaller(Vector a, Vector b) { return (a < b) | (a != a) ? a : b; }

template <class Function>
INLINE Vector by_lane(Function function) {
  Vector result;
  for (int i = 0; i < WIDTH; i++) result[i] = function(i);
  return result;
}

#define EXACT(name, ...) \
  [](auto... x) { return by_lane([&](int i) { return name##f(x[i]...); }); }(__VA_ARGS__)
#define MULTIPLY_ADD(a, b, c) c + a * b  // The compiler makes one instruction of this.

// Returns a mask of the first `count` lanes.
INLINE Bits first_lanes(int count) {
  return by_lane([](int i) { return i; }) < float(count);
}

// These two keep a NaN in `x`. For the portable forms, GCC would compare and blend.
INLINE Vector at_most(Vector x, float limit) {
#if defined(__AVX__)
  asm("vminps %0, %1, %0" : "+v"(x) : "v"(splat(limit)));
  return x;
#else
  return x > limit ? splat(limit) : x;
#endif
}

INLINE Vector at_least(Vector x, float limit) {
#if defined(__AVX__)
  asm("vmaxps %0, %1, %0" : "+v"(x) : "v"(splat(limit)));
  return x;
#else
  return x < limit ? splat(limit) : x;
#endif
}

// exp(y) - 1 = 2^n (exp(r) - 1) + 2^n - 1 for a small r, with y clamped to avoid overflow.
// This makes activations several times faster than with SLEEF, and a few bits less accurate.
INLINE Vector fast_expm1(Vector y) {
  const float rounder = 12582912.0f + 127;  // Leaves n + 127 in the lowest bits of a sum.
  y = at_least(at_most(y, 87), -87);
  Vector shifted = y * 1.44269504f + rounder;
  Vector r = y - (shifted - rounder) * 0.693147181f;
  Vector power = (Vector)((Unsigned)shifted << 23);
  Vector series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f})
    series = series * r + term;
  return power * (series * r) + (power - 1);
}

INLINE Vector fast_tanh(Vector x) {
  Vector e = fast_expm1(x + x);
  return e / (e + 2);
}

// x P(x^2) / Q(x^2), which is a minimax fit to tanh up to 9.1. It takes half as long as `fast_tanh`
// and has a relative error of 3e-7. Near 1 that is too much for an action that atanh will invert.
INLINE Vector rational_tanh(Vector x) {
  const Vector square = at_most(x * x, 9.1f * 9.1f);
  Vector p = splat(1.32429019e-08f), q = splat(7.73248019e-07f);
  for (float term : {2.05341184e-05f, 0.00349129201f, 0.133775011f, 1.0f}) p = p * square + term;
  for (float term : {0.000327842339f, 0.0258609205f, 0.46710822f, 1.0f}) q = q * square + term;
  return at_least(at_most(x * p / q, 1), -1);
}

// Rounds two floats to bfloat16 and packs them into the bits of one.
INLINE Vector pair(Vector a, Vector b) {
  return (Vector)((((Unsigned)a + 0x8000) >> 16) | (((Unsigned)b + 0x8000) & 0xffff0000));
}

// Within each stretch of SPAN floats, takes runs of RUN floats from `a` and `b` in turn. It begins
// at the start of the stretch if HALF is 0, and in its middle if HALF is 1.
template <int HALF, int RUN = 1, int SPAN = WIDTH>
INLINE Vector interleave(Vector a, Vector b) {
  return [&]<size_t... I>(std::index_sequence<I...>) __attribute__((always_inline)) {
#define SOURCE \
  (I / SPAN * SPAN + HALF * SPAN / 2 + I % SPAN / (2 * RUN) * RUN + I % RUN + I / RUN % 2 * WIDTH)
#if defined(__clang__)
    return __builtin_shufflevector(a, b, SOURCE...);
#else
    return __builtin_shuffle(a, b, Bits{SOURCE...});
#endif
#undef SOURCE
  }(std::make_index_sequence<WIDTH>());
}

// Transposes the matrices whose elements are runs of RUN floats, and whose rows are stretches of
// SPAN floats in vectors that are RUN apart.
template <int RUN, int SPAN>
INLINE void transpose_runs(Vector (&square)[WIDTH]) {
  UNROLLED for (int round = RUN; round < SPAN; round *= 2) {
    Vector mixed[WIDTH];
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
      const int first = i / (SPAN / 2) * SPAN + i % RUN, row = i % (SPAN / 2) / RUN * RUN;
      const Vector a = square[first + row], b = square[first + row + SPAN / 2];
      mixed[first + 2 * row] = interleave<0, RUN, SPAN>(a, b);
      mixed[first + 2 * row + RUN] = interleave<1, RUN, SPAN>(a, b);
    }
    UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = mixed[i];
  }
}

// Shuffles are cheapest within four floats, and among whole groups of four.
INLINE void transpose(Vector (&square)[WIDTH]) {
  transpose_runs<1, 4>(square);
  transpose_runs<4, WIDTH>(square);
}

}  // namespace
