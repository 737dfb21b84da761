// The vector machine: a SIMD interpreter for the plans that backends/cpu/encode.py produces.
// It is compiled once for each processor, and never for a particular graph.
//
// A lane is one environment or one sample. Lanes are processed in blocks of a few vectors, and a
// register holds one float for each lane of a block. The order of every sum depends only on the
// plan and the number of threads, so results are deterministic. Subnormal floats count as zero.

#include "operations.h"
#include "plan.h"
#include "products.h"
#include "tiles.h"

namespace {

constexpr int BROADCAST = -1, CONTIGUOUS = -2;  // Patterns that need no table of offsets.

// The arithmetic of operations.h, and the packing of weights for products in bfloat16.
#define FORMULAS(X) ARITHMETIC(X) X(pair, pair(a, b))
#define TYPES(X) X(float32, float) X(bool, bool) X(int32, int32_t) X(int64, int64_t)

#define OPERATIONS             \
  FORMULAS(ONE_OPERATION)      \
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

// Requests the lanes of the second block after this one. In an optimizer's step they are often in
// another core's cache.
template <int V, bool WRITES, class Type>
INLINE void prefetch_later_block(const Type* lanes) {
  for (int i = 2 * V * WIDTH; V == LONG_BLOCK && i < 3 * V * WIDTH; i += 64 / sizeof(Type))
    __builtin_prefetch(lanes + i, WRITES);
}

template <int V, class Type>
INLINE void load(const Block& block, const Instruction& at) {
  const Type* from = static_cast<const Type*>(block.plan.buffers[at.a]) + at.b;
  Vector* out = block.registers + at.out * V;
  float* lanes = reinterpret_cast<float*>(out);
  if (at.c == BROADCAST) {
    for (int v = 0; v < V; v++) out[v] = splat(*from);
  } else if (at.c == CONTIGUOUS && block.count == V * WIDTH) {
    for (int i = 0; i < V * WIDTH; i++) lanes[i] = from[block.start + i];
    prefetch_later_block<V, false>(from + block.start);
  } else if (at.c == CONTIGUOUS) {
    for (int i = 0; i < V * WIDTH; i++) lanes[i] = from[block.start + std::min(i, block.count - 1)];
  } else {
    const int32_t* offsets = block.plan.tables + at.c + block.start;
    const int whole = block.count / WIDTH, last = block.count - 1;
    for (int v = 0; v < whole; v++)
      out[v] = by_lane([&](int i) { return from[offsets[v * WIDTH + i]]; });
    if (whole < V)
      out[whole] = by_lane([&](int i) { return from[offsets[std::min(whole * WIDTH + i, last)]]; });
  }
}

template <int V, class Type>
INLINE void store(const Block& block, const Instruction& at) {
  Type* __restrict to = static_cast<Type*>(block.plan.buffers[at.a]) + at.b;
  const float* lanes = reinterpret_cast<float*>(block.registers + at.out * V);
  if (at.c < 0 && block.count == V * WIDTH) {
    for (int i = 0; i < V * WIDTH; i++) to[block.start + i] = Type(lanes[i]);
    prefetch_later_block<V, true>(to + block.start);
  } else if (at.c < 0) {
    for (int i = 0; i < block.count; i++) to[block.start + i] = Type(lanes[i]);
  } else {
    const int32_t* offsets = block.plan.tables + at.c + block.start;
    for (int i = 0; i < block.count; i++) to[offsets[i]] = Type(lanes[i]);
  }
}

// Moves WIDTH adjacent floats of each lane between memory and WIDTH registers.
template <bool LOADS>
__attribute__((noinline)) void move_run(const Block& block, const Instruction& at) {
  float* memory = static_cast<float*>(block.plan.buffers[at.a]) + at.b;
  const int32_t *numbers = block.plan.tables + at.out, *offsets = block.plan.tables + at.c;
  const int V = block.vectors(), last = block.start + block.count - 1;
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

// How many multiply-adds this thread has done in matrix products, for benchmarks/arithmetic.py.
thread_local int64_t multiply_adds = 0;

// Runs a matrix product. Its table starts with the two sides of the weight matrix.
template <class Header>
INLINE void run_product(void product(const Block&, const Header&), const Block& block, int start) {
  const int32_t* table = block.plan.tables + start;
  multiply_adds += int64_t(table[0]) * table[1] * block.count;
  product(block, *reinterpret_cast<const Header*>(table));
}

// Saves a register for a later loop in slot b of c, or fetches it from there.
template <int V, bool SAVES>
INLINE void move_spilled(const Block& block, const Instruction& at) {
  Vector* spilled = static_cast<Vector*>(block.plan.buffers[at.a]) + at.b;
  Vector* there = spilled + int64_t(block.start / WIDTH) * at.c;
  Vector* here = block.registers + at.out * V;
  for (int64_t v = 0, stride = at.c; v < V; v++) {
    SAVES ? there[v * stride] = here[v] : here[v] = there[v * stride];
  }
}

// Runs a fused loop on one block of V vectors. Returns false if a `require` instruction failed.
template <int V>
bool run_block(const Block& block, const FusedLoop& loop) {
  auto of = [registers = block.registers](int64_t number) { return registers + number * V; };
  Bits failed{}, is_last_real = first_lanes(block.count - (V - 1) * WIDTH);
  const Instruction *next = block.plan.code + loop.first, *end = block.plan.code + loop.totals;
  while (next < end) {
    switch (next->operation) {
// A tensor's elements give a run of the same operation. The processor predicts the branch that
// repeats it far better than the jump of the switch.
#define CASE(name, ...)                                      \
  case op_##name:                                            \
    do {                                                     \
      const Instruction at = *next;                          \
      __VA_ARGS__;                                           \
    } while (++next < end && next->operation == op_##name); \
    break;
#define X(name, formula)                                                       \
  CASE(name, _Pragma("GCC unroll 4") for (int v = 0; v < V; v++) {             \
    [[maybe_unused]] Vector a = of(at.a)[v], b = of(at.b)[v], c = of(at.c)[v]; \
    of(at.out)[v] = formula;                                                   \
  })
      FORMULAS(X)
#undef X
#define X(name, type)                         \
  CASE(load_##name, load<V, type>(block, at)) \
  CASE(store_##name, store<V, type>(block, at))
      TYPES(X)
#undef X
#define X(name, neutral, formula)                                 \
  CASE(reduce_##name, {                                           \
    Vector a = is_last_real ? of(at.a)[V - 1] : splat(neutral), b; \
    for (int v = 0; v < V - 1; v++) b = of(at.a)[v], a = formula; \
    b = block.sums[at.out], block.sums[at.out] = formula;         \
  })
      REDUCTIONS(X)
#undef X
      CASE(load_run, move_run<true>(block, at))
      CASE(store_run, move_run<false>(block, at))
      CASE(spill, move_spilled<V, true>(block, at))
      CASE(reload, move_spilled<V, false>(block, at))
      CASE(constant, for (int v = 0; v < V; v++) of(at.out)[v] = (Vector)(Bits{} + at.a))
      CASE(dense, run_product(dense<false>, block, at.a))
      CASE(outer, run_product(outer<false>, block, at.a))
      CASE(dense_bfloat16, run_product(dense_bfloat16, block, at.a))
      CASE(outer_bfloat16, run_product(outer_bfloat16, block, at.a))
#undef CASE
      default: __builtin_unreachable();
    }
  }
  for (int i = 0; i < WIDTH; i++)
    if (failed[i]) return false;
  return true;
}

// Runs a fused loop on one thread's share of the lanes.
bool run_lanes(const Plan& plan, const FusedLoop& loop, int thread, int threads) {
  const FlushSubnormals flushed;
  const TileSession tiles(loop.uses_bfloat16);
  Vector *sums = plan.sums_of(thread), *workspace = sums + plan.sums;
  Vector* registers = workspace + plan.workspace;
  for (const Instruction* at = plan.code + loop.totals; at < plan.code + loop.end; at++) {
#define X(name, neutral, formula) \
  if (at->operation == op_total_##name) sums[at->out] = splat(neutral);
    REDUCTIONS(X)
#undef X
  }
  const int64_t vectors = (loop.lanes + WIDTH - 1) / WIDTH;
  const int first = vectors * thread / threads, end = vectors * (thread + 1) / threads;
  bool succeeded = true;
  for (int next = first; next < end;) {
    const int left = end - next, blocks = (left + BLOCK - 1) / BLOCK;
    const bool is_long = loop.has_long_blocks && left >= LONG_BLOCK;
    // The last blocks share their vectors evenly, since a product is slow on a single vector.
    const int size = is_long ? LONG_BLOCK : blocks > BLOCK ? BLOCK : (left + blocks - 1) / blocks;
    const int start = next * WIDTH, count = std::min(size * WIDTH, loop.lanes - start);
    const Block block{plan, sums, workspace, registers, start, count, next == first};
    constexpr decltype(&run_block<1>) by_size[] = {run_block<LONG_BLOCK>, run_block<1>,
                                                   run_block<2>, run_block<3>, run_block<4>};
    succeeded &= by_size[is_long ? 0 : size](block, loop);
    next += size;
  }
  return succeeded;
}

// Adds up one thread's share of the rows of a weight's gradient.
void total_outer(const Plan& plan, const Instruction& at, int thread, int threads) {
  float* to = static_cast<float*>(plan.buffers[at.a]);
  const int64_t rows = at.b, columns = at.c, vectors = Outer{at.b, at.c}.vectors();
  const int64_t thread_stride = plan.sums_of(1) - plan.sums_of(0);
  for (int64_t r = rows * thread / threads; r < rows * (thread + 1) / threads; r++) {
    const Vector* sums = plan.sums_of(0) + at.out + r * vectors;
    for (int64_t v = 0; v < vectors; v++) {
      Vector sum = sums[v];
      for (int t = 1; t < threads; t++) sum += sums[t * thread_stride + v];
      float* place = to + r * columns + v * WIDTH;
      if ((v + 1) * WIDTH <= columns) {
        memcpy(place, &sum, sizeof sum);
      } else {
        for (int i = 0; i < columns % WIDTH; i++) place[i] = sum[i];
      }
    }
  }
}

// Combines the threads' partial reductions in a fixed order. Each thread does a share of the work.
void run_totals(const Plan& plan, const FusedLoop& loop, int thread, int threads) {
  if (loop.totals == loop.end) return;
  const FlushSubnormals flushed;
  auto find_share = [&](int64_t t) { return loop.totals + (loop.end - loop.totals) * t / threads; };
  const int first = find_share(thread), end = find_share(thread + 1);
  for (int i = loop.totals; i < loop.end; i++) {
    const Instruction at = plan.code[i];
#define X(name, neutral, formula)                                               \
  if (at.operation == op_total_##name && first <= i && i < end) {               \
    Vector a = plan.sums_of(0)[at.out], b;                                      \
    for (int t = 1; t < threads; t++) b = plan.sums_of(t)[at.out], a = formula; \
    UNROLLED for (int round = 1; round < WIDTH; round *= 2) {                   \
      b = interleave<1>(a, a), a = interleave<0>(a, a), a = formula;            \
    }                                                                           \
    static_cast<float*>(plan.buffers[at.a])[at.b] = a[0];                       \
  }
    REDUCTIONS(X)
#undef X
    if (at.operation == op_total_outer) total_outer(plan, at, thread, threads);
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

// Sets `count[1]` to the multiply-adds of the first `count[0]` threads together.
bool count_multiply_adds(int64_t* count) {
  int64_t total = 0;
#pragma omp parallel num_threads(count[0]) reduction(+ : total)
  total += multiply_adds;
  count[1] = total;
  return true;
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
#pragma omp for schedule(static) nowait
      for (int t = 0; t < threads; t++) succeeded &= run_lanes(*plan, *loop, t, threads);
      if (loop->totals < loop->end) {
#pragma omp barrier
#pragma omp for schedule(static) nowait
        for (int t = 0; t < threads; t++) run_totals(*plan, *loop, t, threads);
      }
    }
  }
  return succeeded;
}
}

#include "routine.h"
#include "scan.h"
