// What each arithmetic instruction computes, on its operands a, b and c. Both back ends read this.
//
// A back end defines the type `Vector` and the names below for it: vectors.h for the CPU's SIMD
// vectors, and backends/cuda/lane.cuh for the single float of a GPU's thread.
//
//   EXACT(f, ...)  A function of the C library whose result is rounded exactly.
//   MATH(f)        Any other function of the C library.
//   failed         Makes the call fail, once it is true in any lane.

#define ARITHMETIC(X)                     \
  X(add, a + b)                           \
  X(sub, a - b)                           \
  X(mul, a * b)                           \
  X(div, a / b)                           \
  X(neg, -a)                              \
  X(abs, absolute(a))                     \
  X(max, larger(a, b))                    \
  X(min, smaller(a, b))                   \
  X(lt, to_float(a < b))                  \
  X(le, to_float(a <= b))                 \
  X(eq, to_float(a == b))                 \
  X(ne, to_float(a != b))                 \
  X(where, a != 0 ? b : c)                \
  X(unsigned_zero, a == 0 ? Vector{} : a) \
  X(sqrt, EXACT(sqrt, a))                 \
  X(floor, EXACT(floor, a))               \
  X(trunc, EXACT(trunc, a))               \
  X(round, EXACT(nearbyint, a))           \
  X(fmod, EXACT(fmod, a, b))              \
  X(exp, MATH(exp)(a))                    \
  X(expm1, MATH(expm1)(a))                \
  X(log, MATH(log)(a))                    \
  X(log1p, MATH(log1p)(a))                \
  X(sin, MATH(sin)(a))                    \
  X(cos, MATH(cos)(a))                    \
  X(tan, MATH(tan)(a))                    \
  X(asin, MATH(asin)(a))                  \
  X(acos, MATH(acos)(a))                  \
  X(erf, MATH(erf)(a))                    \
  X(atan2, MATH(atan2)(a, b))             \
  X(pow, MATH(pow)(a, b))                 \
  X(tanh, fast_tanh(a))                   \
  X(tanh_backward, a * (1 - b * b))       \
  X(sigmoid, 1 / (2 + fast_expm1(-a)))    \
  X(sigmoid_backward, a * (1 - b) * b)    \
  X(lerp, a + c * (b - a))                \
  X(add_square, MULTIPLY_ADD(b, b, a))    \
  X(require, (failed |= b == 0, a))

// Each entry has the value of an empty reduction, and the formula that takes in another value.
#define REDUCTIONS(X) \
  X(add, 0, a + b) X(max, -INFINITY, larger(a, b)) X(min, INFINITY, smaller(a, b))
