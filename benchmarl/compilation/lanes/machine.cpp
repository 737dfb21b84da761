// The vector machine: a SIMD interpreter for the plans that backends/cpu/encode.py produces.
// It is compiled once for each processor, and never for a particular graph.
//
// A lane is one environment or one sample. Lanes are processed in blocks of up to BLOCK vectors,
// and a register holds one float for each lane of a block. The order of every sum depends only on
// the plan and the number of threads, so results are deterministic.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
#define WIDTH 16
#elif defined(__AVX__)
#define WIDTH 8
#else
#define WIDTH 4
#endif
#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * WIDTH), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * WIDTH), may_alias));
typedef uint32_t Unsigned __attribute__((vector_size(4 * WIDTH)));

// SLEEF, which is part of libtorch, has the functions that torch's own kernels call.
#define JOIN(name, width) Sleef_##name##f##width##_u10
#define NAMED(name, width) JOIN(name, width)
#define SLEEF(name) NAMED(name, WIDTH)
extern "C" {
Vector SLEEF(exp)(Vector), SLEEF(expm1)(Vector), SLEEF(log)(Vector), SLEEF(log1p)(Vector);
Vector SLEEF(sin)(Vector), SLEEF(cos)(Vector), SLEEF(tan)(Vector), SLEEF(erf)(Vector);
Vector SLEEF(asin)(Vector), SLEEF(acos)(Vector);
Vector SLEEF(atan2)(Vector, Vector), SLEEF(pow)(Vector, Vector);
}

namespace {

constexpr int BLOCK = 4;  // The number of vectors in one register.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE = 24;  // How many accumulators of a matrix product fit in CPU registers.
#else
constexpr int TILE = 12;
#endif
constexpr int BROADCAST = -1, CONTIGUOUS = -2;  // Patterns that need no table of offsets.

INLINE Vector splat(float value) { return value - Vector{}; }
INLINE Vector to_float(Bits mask) { return (Vector)(mask & (Bits)splat(1)); }
INLINE Vector larger(Vector a, Vector b) { return (a > b) | (a != a) ? a : b; }
INLINE Vector smaller(Vector a, Vector b) { return (a < b) | (a != a) ? a : b; }

template <class Function>
INLINE Vector by_lane(Function function) {
  Vector result;
  for (int i = 0; i < WIDTH; i++) result[i] = function(i);
  return result;
}

// exp(y) - 1 = 2^n (exp(r) - 1) + 2^n - 1 for a small r, with y clamped to avoid overflow.
// This makes activations several times faster than with SLEEF, and a few bits less accurate.
INLINE Vector fast_expm1(Vector y) {
  const float rounder = 12582912.0f + 127;  // Leaves n + 127 in the lowest bits of a sum.
  y = y > 87 ? splat(87) : y;
  y = y < -87 ? splat(-87) : y;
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

// Rounds two floats to bfloat16 and packs them into the bits of one.
INLINE Vector pair(Vector a, Vector b) {
  return (Vector)((((Unsigned)a + 0x8000) >> 16) | (((Unsigned)b + 0x8000) & 0xffff0000));
}

// Each entry gives an opcode and its formula on the operands a, b and c.
#define ARITHMETIC(X)                                        \
  X(add, a + b)                                              \
  X(sub, a - b)                                              \
  X(mul, a * b)                                              \
  X(div, a / b)                                              \
  X(neg, -a)                                                 \
  X(abs, (Vector)((Bits)a & 0x7fffffff))                     \
  X(max, larger(a, b))                                       \
  X(min, smaller(a, b))                                      \
  X(lt, to_float(a < b))                                     \
  X(le, to_float(a <= b))                                    \
  X(eq, to_float(a == b))                                    \
  X(ne, to_float(a != b))                                    \
  X(where, a != 0 ? b : c)                                   \
  X(unsigned_zero, a == 0 ? Vector{} : a)                    \
  X(sqrt, by_lane([&](int i) { return sqrtf(a[i]); }))       \
  X(floor, by_lane([&](int i) { return floorf(a[i]); }))     \
  X(trunc, by_lane([&](int i) { return truncf(a[i]); }))     \
  X(round, by_lane([&](int i) { return nearbyintf(a[i]); })) \
  X(fmod, by_lane([&](int i) { return fmodf(a[i], b[i]); })) \
  X(exp, SLEEF(exp)(a))                                      \
  X(expm1, SLEEF(expm1)(a))                                  \
  X(log, SLEEF(log)(a))                                      \
  X(log1p, SLEEF(log1p)(a))                                  \
  X(sin, SLEEF(sin)(a))                                      \
  X(cos, SLEEF(cos)(a))                                      \
  X(tan, SLEEF(tan)(a))                                      \
  X(asin, SLEEF(asin)(a))                                    \
  X(acos, SLEEF(acos)(a))                                    \
  X(erf, SLEEF(erf)(a))                                      \
  X(atan2, SLEEF(atan2)(a, b))                               \
  X(pow, SLEEF(pow)(a, b))                                   \
  X(tanh, fast_tanh(a))                                      \
  X(tanh_backward, a * (1 - b * b))                          \
  X(sigmoid, 1 / (2 + fast_expm1(-a)))                       \
  X(sigmoid_backward, a * (1 - b) * b)                       \
  X(lerp, a + c * (b - a))                                   \
  X(add_square, a + b * b)                                   \
  X(pair, pair(a, b))                                        \
  X(require, (failed |= b == 0, a))
#define TYPES(X) X(float32, float) X(bool, bool) X(int32, int32_t) X(int64, int64_t)
#define REDUCTIONS(X) \
  X(add, 0, a + b) X(max, -INFINITY, larger(a, b)) X(min, INFINITY, smaller(a, b))

#define OPERATIONS             \
  ARITHMETIC(ONE_OPERATION)    \
  TYPES(LOAD_AND_STORE)        \
  REDUCTIONS(REDUCE_AND_TOTAL) \
  OPERATION(load_run)          \
  OPERATION(store_run)         \
  OPERATION(spill)             \
  OPERATION(reload)            \
  OPERATION(constant)          \
  OPERATION(dense)             \
  OPERATION(dense_bfloat16)    \
  OPERATION(outer)             \
  OPERATION(outer_bfloat16)    \
  OPERATION(total_outer)
#define ONE_OPERATION(name, ...) OPERATION(name)
#define LOAD_AND_STORE(name, ...) OPERATION(load_##name) OPERATION(store_##name)
#define REDUCE_AND_TOTAL(name, ...) OPERATION(reduce_##name) OPERATION(total_##name)
#define OPERATION(name) op_##name,
enum Operation : int32_t { OPERATIONS };
#undef OPERATION

struct Instruction {
  Operation operation;
  int32_t out, a, b, c;
};

// One pass over the lanes. The instructions in [first, totals) run for each block. Those in
// [totals, end) run once afterwards, and write out the reductions.
struct FusedLoop {
  int32_t lanes, first, totals, end, is_parallel;
};

struct Plan {
  const FusedLoop* loops;
  const Instruction* code;
  const int32_t* tables;
  void* const* buffers;
  Vector* scratch;  // Each thread has its accumulators, its workspace and its registers here.
  int64_t sums, workspace, registers, threads;

  Vector* sums_of(int thread) const { return scratch + thread * (sums + workspace + registers); }
};

// The lanes that one thread processes together: `count` lanes, starting at lane `start`.
struct Block {
  const Plan& plan;
  Vector *sums, *workspace, *registers;
  int start, count;

  // Returns a mask of the lanes below `count`. The others are padding, and repeat the last lane.
  INLINE Bits is_real(int vector) const {
    return by_lane([](int i) { return i; }) < float(count - vector * WIDTH);
  }
};

template <int V, class Type>
INLINE void load(const Block& block, const Instruction& at) {
  const Type* from = static_cast<const Type*>(block.plan.buffers[at.a]) + at.b;
  Vector* out = block.registers + at.out * V;
  float* lanes = reinterpret_cast<float*>(out);
  if (at.c == BROADCAST) {
    for (int v = 0; v < V; v++) out[v] = splat(*from);
  } else if (at.c == CONTIGUOUS && block.count == V * WIDTH) {
    for (int i = 0; i < V * WIDTH; i++) lanes[i] = from[block.start + i];
  } else if (at.c == CONTIGUOUS) {
    for (int i = 0; i < V * WIDTH; i++) lanes[i] = from[block.start + std::min(i, block.count - 1)];
  } else {
    const int32_t* offsets = block.plan.tables + at.c + block.start;
    out[V - 1] = splat(from[offsets[block.count - 1]]);
    for (int i = 0; i < block.count; i++) lanes[i] = from[offsets[i]];
  }
}

template <int V, class Type>
INLINE void store(const Block& block, const Instruction& at) {
  Type* __restrict to = static_cast<Type*>(block.plan.buffers[at.a]) + at.b;
  const float* lanes = reinterpret_cast<float*>(block.registers + at.out * V);
  if (at.c < 0 && block.count == V * WIDTH) {
    for (int i = 0; i < V * WIDTH; i++) to[block.start + i] = Type(lanes[i]);
  } else if (at.c < 0) {
    for (int i = 0; i < block.count; i++) to[block.start + i] = Type(lanes[i]);
  } else {
    const int32_t* offsets = block.plan.tables + at.c + block.start;
    for (int i = 0; i < block.count; i++) to[offsets[i]] = Type(lanes[i]);
  }
}

template <bool IN_PAIRS>
INLINE Vector multiply_add(Vector a, Vector b, Vector sum) {
  if (!IN_PAIRS) return a * b + sum;
#if defined(__AVX512BF16__)
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else  // This emulation is no faster than float32, but lets any processor test bfloat16 plans.
  auto low = [](Vector both) { return (Vector)((Unsigned)both << 16); };
  auto high = [](Vector both) { return (Vector)((Unsigned)both & 0xffff0000); };
  return low(a) * low(b) + (high(a) * high(b) + sum);
#endif
}

// For each row r from `first` to `rows`: result(r)[v] = start(r, v) + the sum over k of
// scalars(r)[k * stride] * vectors(k)[v]. It takes R rows at a time, and fewer at the end.
template <bool IN_PAIRS, int V, int R = std::min(TILE / V, 8)>
INLINE void multiply(int first, int rows, int depth, int64_t stride, auto scalars, auto vectors,
                     auto start, auto result) {
  for (; first + R <= rows; first += R) {
    Vector sums[R][V];
    const float* row[R];
    UNROLLED for (int r = 0; r < R; r++) {
      row[r] = scalars(first + r);
      UNROLLED for (int v = 0; v < V; v++) sums[r][v] = start(first + r, v);
    }
    for (int64_t k = 0, at = 0; k < depth; k++, at += stride) {
      const Vector* column = vectors(k);
      UNROLLED for (int r = 0; r < R; r++) {
        Vector factor = splat(row[r][at]);
        UNROLLED for (int v = 0; v < V; v++) {
          sums[r][v] = multiply_add<IN_PAIRS>(factor, column[v], sums[r][v]);
        }
      }
    }
    UNROLLED for (int r = 0; r < R; r++) {
      Vector* to = result(first + r);
      UNROLLED for (int v = 0; v < V; v++) to[v] = sums[r][v];
    }
  }
  if constexpr (R > 1) {
    constexpr int FEWER = R > 4 ? 4 : R / 2;
    multiply<IN_PAIRS, V, FEWER>(first, rows, depth, stride, scalars, vectors, start, result);
  }
}

// A dense layer: in each lane, outputs = inputs @ weights + bias. In the table, this header is
// followed by the numbers of the input and output registers.
struct Dense {
  int32_t inputs, outputs, weights, offset, input_stride, output_stride;
  int32_t bias, bias_offset, bias_stride;
};

// With IN_PAIRS, the weights of inputs k and k + inputs / 2 are given as a pair.
template <int V, bool IN_PAIRS>
void dense(const Block& block, const int32_t* table) {
  const Dense layer = *reinterpret_cast<const Dense*>(table);
  const int32_t *inputs = table + sizeof(Dense) / 4, *outputs = inputs + layer.inputs;
  auto floats = [&](int buffer) { return static_cast<const float*>(block.plan.buffers[buffer]); };
  const float* weights = floats(layer.weights) + layer.offset;
  const float* bias = floats(layer.bias) + layer.bias_offset;
  Vector *registers = block.registers, *pairs = block.workspace;
  const int depth = layer.inputs >> IN_PAIRS;
  for (int k = 0; IN_PAIRS && k < depth; k++)
    for (int v = 0; v < V; v++)
      pairs[k * V + v] = pair(registers[inputs[k] * V + v], registers[inputs[k + depth] * V + v]);
  multiply<IN_PAIRS, V>(
      0, layer.outputs, depth, layer.input_stride,
      [&](int64_t r) { return weights + r * layer.output_stride; },
      [&](int64_t k) { return IN_PAIRS ? pairs + k * V : registers + inputs[k] * V; },
      [&](int r, int) { return splat(bias[r * layer.bias_stride]); },
      [&](int r) { return registers + outputs[r] * V; });
}

template <int HALF, size_t... I>
INLINE Vector interleave(Vector a, Vector b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (HALF + I / 2 + I % 2 * WIDTH)...);
#else
  return __builtin_shuffle(a, b, Bits{(HALF + I / 2 + I % 2 * WIDTH)...});
#endif
}

INLINE void transpose(Vector (&square)[WIDTH]) {
  UNROLLED for (int round = 1; round < WIDTH; round *= 2) {
    Vector mixed[WIDTH];
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
      Vector a = square[i], b = square[i + WIDTH / 2];
      mixed[2 * i] = interleave<0>(a, b, std::make_index_sequence<WIDTH>());
      mixed[2 * i + 1] = interleave<WIDTH / 2>(a, b, std::make_index_sequence<WIDTH>());
    }
    UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = mixed[i];
  }
}

// Moves WIDTH adjacent floats of each lane between memory and WIDTH registers.
template <int V, bool LOADS>
void move_run(const Block& block, const Instruction& at) {
  float* memory = static_cast<float*>(block.plan.buffers[at.a]) + at.b;
  const int32_t *numbers = block.plan.tables + at.out, *offsets = block.plan.tables + at.c;
  const int last = block.start + block.count - 1;
  Vector* registers = block.registers;
  for (int v = 0, first = block.start; v < V; v++, first += WIDTH) {
    Vector square[WIDTH];
    auto place = [&](int i) { return memory + offsets[std::min(first + i, last)]; };
    UNROLLED for (int i = 0; i < WIDTH; i++) {
      const float* from = LOADS ? place(i) : (float*)(registers + numbers[i] * V + v);
      memcpy(square + i, from, sizeof(Vector));
    }
    transpose(square);
    UNROLLED for (int i = 0; i < WIDTH; i++) {
      if (LOADS) registers[numbers[i] * V + v] = square[i];
      if (!LOADS && first + i <= last) memcpy(place(i), square + i, sizeof(Vector));
    }
  }
}

// A weight's gradient: sums[r][c] += the sum over lanes of left[r] * right[c].
// In the table, the registers' numbers follow this header. Each row is padded to whole vectors.
struct Outer {
  int32_t rows, columns, sums;

  int vectors() const { return (columns + WIDTH - 1) / WIDTH; }
};

template <int V, bool IN_PAIRS>
void outer(const Block& block, const int32_t* table) {
  const Outer shape = *reinterpret_cast<const Outer*>(table);
  const int32_t *left = table + sizeof(Outer) / 4, *right = left + shape.rows;
  constexpr int DEEP = IN_PAIRS ? (V + 1) / 2 : V;
  Vector *panel = block.workspace, *pairs = panel + BLOCK * BLOCK * WIDTH;
  Vector* registers = block.registers;
  Bits is_real[V];
  for (int v = 0; v < V; v++) is_real[v] = block.is_real(v);
  auto read = [&](int number, int v) {
    const Vector* lanes = registers + number * V;
    auto real = [&](int i) { return i < V ? (Vector)((Bits)lanes[i] & is_real[i]) : Vector{}; };
    return IN_PAIRS ? pair(real(v), real(v + DEEP)) : lanes[v];
  };
  for (int r = 0; IN_PAIRS && r < shape.rows; r++)
    for (int v = 0; v < DEEP; v++) pairs[r * DEEP + v] = read(left[r], v);

  const int vectors = shape.vectors();
  auto add_columns = [&]<int WIDE>(int first) {
    for (int c = 0; c < WIDE; c++) {
      for (int v = 0; v < DEEP; v++) {
        Vector square[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) {
          square[i] = read(right[std::min((first + c) * WIDTH + i, shape.columns - 1)], v);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < WIDTH; i++) panel[(v * WIDTH + i) * WIDE + c] = square[i];
      }
    }
    auto sums = [&](int r) { return block.sums + shape.sums + r * vectors + first; };
    auto lanes = [&](int r) { return IN_PAIRS ? pairs + r * DEEP : registers + left[r] * V; };
    multiply<IN_PAIRS, WIDE>(
        0, shape.rows, std::min(block.count, DEEP * WIDTH), 1,
        [&](int r) { return reinterpret_cast<const float*>(lanes(r)); },
        [&](int64_t k) { return panel + k * WIDE; },
        [&](int r, int v) { return sums(r)[v]; }, sums);
  };
  int first = 0;
  for (; first + BLOCK <= vectors; first += BLOCK) add_columns.template operator()<BLOCK>(first);
  for (; first < vectors; first++) add_columns.template operator()<1>(first);
}

// Runs a fused loop on one block of V vectors. Returns false if a `require` instruction failed.
template <int V>
bool run_block(const Block& block, const FusedLoop& loop) {
  Vector* registers = block.registers;
  Bits failed{}, is_last_real = block.is_real(V - 1);
  const Instruction* end = block.plan.code + loop.totals;
  for (const Instruction* next = block.plan.code + loop.first; next < end; next++) {
    const Instruction at = *next;
    switch (at.operation) {
#define X(name, formula)                                                                \
  case op_##name:                                                                       \
    UNROLLED for (int v = 0; v < V; v++) {                                              \
      [[maybe_unused]] Vector a = registers[at.a * V + v], b = registers[at.b * V + v], \
                              c = registers[at.c * V + v];                              \
      registers[at.out * V + v] = formula;                                              \
    }                                                                                   \
    break;
      ARITHMETIC(X)
#undef X
#define X(name, type)                                   \
  case op_load_##name: load<V, type>(block, at); break; \
  case op_store_##name: store<V, type>(block, at); break;
      TYPES(X)
#undef X
#define X(name, neutral, formula)                               \
  case op_reduce_##name: {                                      \
    const Vector* lanes = registers + at.a * V;                 \
    Vector a = is_last_real ? lanes[V - 1] : splat(neutral), b; \
    for (int v = 0; v < V - 1; v++) b = lanes[v], a = formula;  \
    b = block.sums[at.out], block.sums[at.out] = formula;       \
    break;                                                      \
  }
      REDUCTIONS(X)
#undef X
      case op_load_run: move_run<V, true>(block, at); break;
      case op_store_run: move_run<V, false>(block, at); break;
      case op_spill:  // Saves a register for a later loop, in slot b of c.
      case op_reload:
        for (int64_t v = 0; v < V; v++) {
          Vector* spilled = static_cast<Vector*>(block.plan.buffers[at.a]) + at.b;
          Vector& there = spilled[(block.start / WIDTH + v) * at.c];
          Vector& here = registers[at.out * V + v];
          at.operation == op_spill ? there = here : here = there;
        }
        break;
      case op_constant:
        for (int v = 0; v < V; v++) registers[at.out * V + v] = (Vector)(Bits{} + at.a);
        break;
      case op_dense: dense<V, false>(block, block.plan.tables + at.a); break;
      case op_outer: outer<V, false>(block, block.plan.tables + at.a); break;
      case op_dense_bfloat16: dense<V, true>(block, block.plan.tables + at.a); break;
      case op_outer_bfloat16: outer<V, true>(block, block.plan.tables + at.a); break;
      default: __builtin_unreachable();
    }
  }
  for (int i = 0; i < WIDTH; i++)
    if (failed[i]) return false;
  return true;
}

// Runs a fused loop on one thread's share of the lanes.
bool run_lanes(const Plan& plan, const FusedLoop& loop, int thread, int threads) {
  Vector* sums = plan.sums_of(thread);
  for (const Instruction* at = plan.code + loop.totals; at < plan.code + loop.end; at++) {
#define X(name, neutral, formula) \
  if (at->operation == op_total_##name) sums[at->out] = splat(neutral);
    REDUCTIONS(X)
#undef X
    if (at->operation == op_total_outer)
      std::fill_n(sums + at->out, at->b * Outer{at->b, at->c}.vectors(), Vector{});
  }
  const int64_t vectors = (loop.lanes + WIDTH - 1) / WIDTH;
  const int end = std::min<int>(vectors * (thread + 1) / threads * WIDTH, loop.lanes);
  bool succeeded = true;
  for (int start = vectors * thread / threads * WIDTH; start < end; start += BLOCK * WIDTH) {
    const int count = std::min(end - start, BLOCK * WIDTH);
    Vector* workspace = sums + plan.sums;
    const Block block{plan, sums, workspace, workspace + plan.workspace, start, count};
    constexpr decltype(&run_block<1>) by_size[] = {run_block<1>, run_block<2>, run_block<3>,
                                                   run_block<4>};
    succeeded &= by_size[(count - 1) / WIDTH](block, loop);
  }
  return succeeded;
}

// Combines the threads' partial reductions in a fixed order. Each thread does a share of the work.
void run_totals(const Plan& plan, const FusedLoop& loop, int thread, int threads) {
  for (int i = loop.totals; i < loop.end; i++) {
    const Instruction at = plan.code[i];
    float* to = static_cast<float*>(plan.buffers[at.a]);
    const bool is_mine = int64_t(i - loop.totals) * threads / (loop.end - loop.totals) == thread;
#define X(name, neutral, formula)                                               \
  if (at.operation == op_total_##name && is_mine) {                             \
    Vector a = plan.sums_of(0)[at.out], b;                                      \
    for (int t = 1; t < threads; t++) b = plan.sums_of(t)[at.out], a = formula; \
    UNROLLED for (int round = 1; round < WIDTH; round *= 2) {                   \
      b = interleave<WIDTH / 2>(a, a, std::make_index_sequence<WIDTH>());       \
      a = interleave<0>(a, a, std::make_index_sequence<WIDTH>()), a = formula;  \
    }                                                                           \
    to[at.b] = a[0];                                                            \
  }
    REDUCTIONS(X)
#undef X
    if (at.operation != op_total_outer) continue;
    const int64_t rows = at.b, columns = at.c, vectors = Outer{at.b, at.c}.vectors();
    for (int64_t r = rows * thread / threads; r < rows * (thread + 1) / threads; r++) {
      for (int64_t v = 0; v < vectors; v++) {
        Vector sum = plan.sums_of(0)[at.out + r * vectors + v];
        for (int t = 1; t < threads; t++) sum += plan.sums_of(t)[at.out + r * vectors + v];
        float* place = to + r * columns + v * WIDTH;
        if ((v + 1) * WIDTH <= columns) {
          memcpy(place, &sum, sizeof sum);
        } else {
          memcpy(place, &sum, 4 * (columns % WIDTH));
        }
      }
    }
  }
}

}  // namespace

extern "C" {

int width() { return WIDTH; }

bool has_bfloat16() {
#if defined(__AVX512BF16__) || defined(EMULATE_BFLOAT16)
  return true;
#else
  return false;
#endif
}

#define OPERATION(name) #name " "
const char* operations() { return OPERATIONS; }

// Runs the fused loops in [first, end). Returns false if a `require` instruction failed.
bool run(const Plan* plan, int first, int end) {
  bool succeeded = true;
  for (const FusedLoop* loop = plan->loops + first; loop < plan->loops + end; loop++) {
    const int vectors = (loop->lanes + WIDTH - 1) / WIDTH;
    const int threads = loop->is_parallel ? std::min<int>(plan->threads, vectors) : 1;
    if (threads == 1) {
      succeeded &= run_lanes(*plan, *loop, 0, 1);
      run_totals(*plan, *loop, 0, 1);
      continue;
    }
#pragma omp parallel num_threads(plan->threads) reduction(& : succeeded)
    {
#pragma omp for schedule(static)
      for (int t = 0; t < threads; t++) succeeded &= run_lanes(*plan, *loop, t, threads);
#pragma omp for schedule(static) nowait
      for (int t = 0; t < threads; t++) run_totals(*plan, *loop, t, threads);
    }
  }
  return succeeded;
}
}

#include "routine.h"
#include "scan.h"
