// The machine's matrix products: a dense layer in each lane, and a weight's gradient over lanes.
//
// Both copy one operand into a *panel*, which is a few vectors wide and stays in the L1 cache. The
// other operand's elements are broadcast, and a tile of the result is summed in CPU registers.

#pragma once

#include "plan.h"

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int TILE = 24;  // How many accumulators of a matrix product fit in CPU registers.
#else
constexpr int TILE = 12;
#endif

// Calls `function<C>(first)` for panels of C vectors that together are `vectors` wide. One row of a
// panel has to fit in the CPU registers that the accumulators and one broadcast leave free.
INLINE void split_into_panels(int vectors, auto function) {
  constexpr int USUAL = TILE / 6;
  for (int first = 0; first < vectors;) {
    const int left = vectors - first;
    // A panel of one vector needs a load for each multiplication, so it is a last resort.
    const int size = left == USUAL + 1 ? 3 : std::min(left, USUAL);
    if (size == 1) function.template operator()<1>(first);
    if (size == 2) function.template operator()<2>(first);
    if (size == 3) function.template operator()<3>(first);
    if constexpr (USUAL == 4)
      if (size == 4) function.template operator()<4>(first);
    first += size;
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

// For each row r from `first` to `rows`, adds the sum over k of scalars(r)[k * stride] *
// panel[k][c] to start(r), and calls finish(r, those C vectors). It takes R rows at a time, and
// fewer at the end. With PREFETCHES, it requests the scalars of the next rows meanwhile.
template <bool IN_PAIRS, int C, bool PREFETCHES = false, int R = std::min(TILE / C, 8)>
INLINE void multiply(int first, int rows, int depth, int64_t stride, auto scalars,
                     const Vector* panel, auto start, auto finish) {
  for (; first + R <= rows; first += R) {
    Vector sums[R][C];
    const float* row[R];
    UNROLLED for (int r = 0; r < R; r++) {
      row[r] = scalars(first + r);
      const Vector initial = start(first + r);
      UNROLLED for (int c = 0; c < C; c++) sums[r][c] = initial;
    }
    const Vector *column = panel, *end = panel + depth * C;
    const float* next = row[0] + (stride == 1 ? R * (row[R > 1] - row[0]) : 16);
    const int64_t next_stride = stride == 1 ? R : stride;
    int64_t at = 0;
    _Pragma("GCC unroll 2") do {
      if (PREFETCHES) __builtin_prefetch(next, 0, 2), next += next_stride;
      UNROLLED for (int r = 0; r < R; r++) {
        const Vector factor = splat(row[r][at]);
        UNROLLED for (int c = 0; c < C; c++) {
          sums[r][c] = multiply_add<IN_PAIRS>(factor, column[c], sums[r][c]);
        }
      }
      column += C, at += stride;
    } while (column != end);
    UNROLLED for (int r = 0; r < R; r++) finish(first + r, sums[r]);
  }
  if constexpr (R > 1) {
    constexpr int FEWER = R > 4 ? 4 : R - 1;
    multiply<IN_PAIRS, C, false, FEWER>(first, rows, depth, stride, scalars, panel, start, finish);
  }
}

// What a dense layer applies to its outputs while they are still in the L1 cache.
enum Activation : int32_t { IDENTITY, TANH, TANH_BACKWARD };

// A dense layer: in each lane, outputs = activation(inputs @ weights + bias). In the table, this
// header is followed by the numbers of the registers: the inputs, for TANH_BACKWARD the results of
// the forward pass, and the outputs. In bfloat16, the weights of inputs k and k + inputs / 2 are
// given as a pair, and each output's pairs are adjacent.
struct Dense {
  int32_t inputs, outputs, weights, offset, input_stride, output_stride;
  int32_t bias, bias_offset, bias_stride;
  Activation activation;

  const int32_t* input_numbers() const { return reinterpret_cast<const int32_t*>(this + 1); }
  const int32_t* forward_numbers() const { return input_numbers() + inputs; }
  const int32_t* output_numbers() const {
    return forward_numbers() + (activation == TANH_BACKWARD) * outputs;
  }
};

// Writes C vectors of each of a dense layer's outputs to its register, with the activation.
template <int C>
struct OutputWriter {
  Vector* registers;
  int64_t V;  // The number of vectors in a register.
  const int32_t *outputs, *forward;
  Activation activation;

  OutputWriter(const Dense& layer, Vector* registers, int64_t V)
      : registers(registers),
        V(V),
        outputs(layer.output_numbers()),
        forward(layer.forward_numbers()),
        activation(layer.activation) {}

  INLINE void operator()(int r, const Vector (&sums)[C]) const {
    Vector* to = registers + outputs[r] * V;
    if (activation == TANH_BACKWARD) {
      const Vector* y = registers + forward[r] * V;
      UNROLLED for (int c = 0; c < C; c++) to[c] = sums[c] * (1 - y[c] * y[c]);
    } else {
      UNROLLED for (int c = 0; c < C; c++) to[c] = sums[c];
    }
  }

  // Call this after writing some outputs. tanh needs too many CPU registers to be applied earlier.
  INLINE void finish(int first, int end) const {
    for (int r = first; activation == TANH && r < end; r++) {
      Vector* x = registers + outputs[r] * V;
      UNROLLED for (int c = 0; c < C; c++) x[c] = rational_tanh(x[c]);
    }
  }
};

// Copies C vectors of each of a dense layer's inputs, or of each pair of them, into the panel.
template <bool IN_PAIRS, int C>
INLINE void pack_inputs(const Dense& layer, const Vector* registers, int64_t V, Vector* panel) {
  const int32_t* inputs = layer.input_numbers();
  const int depth = layer.inputs >> IN_PAIRS;
  for (int k = 0; k < depth; k++) {
    const Vector* x = registers + inputs[k] * V;
    UNROLLED for (int c = 0; c < C; c++) {
      panel[k * C + c] = IN_PAIRS ? pair(x[c], registers[inputs[k + depth] * V + c]) : x[c];
    }
  }
}

template <bool IN_PAIRS, int C>
__attribute__((noinline)) void dense_panel(const Block& block, const Dense& layer, int first) {
  const float* weights = block.floats(layer.weights) + layer.offset;
  const float* bias = block.floats(layer.bias) + layer.bias_offset;
  const int64_t V = block.vectors(), output_stride = layer.output_stride;
  const int64_t bias_stride = layer.bias_stride;
  Vector *registers = block.registers + first, *panel = block.workspace;
  pack_inputs<IN_PAIRS, C>(layer, registers, V, panel);
  const OutputWriter<C> write(layer, registers, V);
  constexpr int CHUNK = 24;  // A multiple of each tile's number of rows.
  for (int row = 0; row < layer.outputs; row += CHUNK) {
    const int end = std::min(row + CHUNK, layer.outputs);
    // With one vector, loads limit the speed, and leave no room for prefetching.
    multiply<IN_PAIRS, C, (C > 1)>(
        row, end, layer.inputs >> IN_PAIRS, layer.input_stride,
        [=](int r) { return weights + r * output_stride; }, panel,
        [=](int r) { return splat(bias[r * bias_stride]); }, write);
    write.finish(row, end);
  }
}

template <bool IN_PAIRS>
__attribute__((noinline)) void dense(const Block& block, const Dense& layer) {
  split_into_panels(block.vectors(),
                    [&]<int C>(int first) { dense_panel<IN_PAIRS, C>(block, layer, first); });
}

// A weight's gradient: sums[r][c] += the sum over lanes of left[r] * right[c]. In the table, the
// registers' numbers follow this header. The sums are padded to a multiple of WIDTH both ways.
struct Outer {
  int32_t rows, columns, sums;
  int32_t is_first;  // Of the loop's instructions that add to these sums.

  const int32_t* left_numbers() const { return reinterpret_cast<const int32_t*>(this + 1); }
  const int32_t* right_numbers() const { return left_numbers() + rows; }
  int vectors() const { return (columns + WIDTH - 1) / WIDTH; }
};

// Reads an operand of `Outer`. In bfloat16, each vector is paired with one of the second half.
template <bool IN_PAIRS>
struct LaneReader {
  const Vector* registers;
  int64_t V, deep;  // The number of vectors in a register, and of those that `read` returns.
  Bits is_real[BLOCK];

  explicit LaneReader(const Block& block)
      : registers(block.registers), V(block.vectors()), deep(IN_PAIRS ? (V + 1) / 2 : V) {
    for (int v = 0; IN_PAIRS && v < BLOCK; v++) is_real[v] = first_lanes(block.count - v * WIDTH);
  }

  INLINE Vector read(int number, int v) const {
    const Vector* lanes = registers + number * V;
    auto real = [&](int i) { return i < V ? (Vector)((Bits)lanes[i] & is_real[i]) : Vector{}; };
    return IN_PAIRS ? pair(real(v), real(v + deep)) : lanes[v];
  }

  // Writes all of the left operand to `pairs`, as [rows][deep].
  void pack_left(const Outer& shape, Vector* pairs) const {
    for (int r = 0; r < shape.rows; r++)
      for (int v = 0; v < deep; v++) pairs[r * deep + v] = read(shape.left_numbers()[r], v);
  }

  // Writes `width` vectors of columns from vector `first` on to `panel`, as [lanes][width].
  __attribute__((noinline)) void pack_right(const Outer& shape, int first, int64_t width,
                                            Vector* __restrict panel) const {
    const int32_t* right = shape.right_numbers();
    for (int c = 0; c < width; c++) {
      int numbers[WIDTH];
      UNROLLED for (int i = 0; i < WIDTH; i++) {
        numbers[i] = right[std::min((first + c) * WIDTH + i, shape.columns - 1)];
      }
      for (int v = 0; v < deep; v++) {
        Vector square[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = read(numbers[i], v);
        transpose(square);
        UNROLLED for (int i = 0; i < WIDTH; i++) panel[(v * WIDTH + i) * width + c] = square[i];
      }
    }
  }
};

// In the workspace, the pairs of the left operand come after the largest panel.
constexpr int LARGEST_PANEL = BLOCK * WIDTH * 4;

template <bool IN_PAIRS, int C>
__attribute__((noinline)) void outer_panel(const Block& block, const Outer& shape, int first,
                                           int64_t deep) {
  const int32_t* left = shape.left_numbers();
  const int64_t vectors = shape.vectors();
  const Vector* lanes = IN_PAIRS ? block.workspace + LARGEST_PANEL : block.registers;
  Vector* totals = block.sums + shape.sums + first;
  const bool overwrites = block.is_first && shape.is_first;
  multiply<IN_PAIRS, C>(
      0, shape.rows, std::min<int>(block.count, deep * WIDTH), 1,
      [=](int r) { return (const float*)(lanes + (IN_PAIRS ? r : left[r]) * deep); },
      block.workspace,
      [=](int r) {
        UNROLLED for (int c = 0; c < C; c += 16 / WIDTH) {
          __builtin_prefetch(totals + r * vectors + C + c, 1);  // For the next panel.
        }
        return Vector{};
      },
      [=](int r, const Vector(&sums)[C]) {
        Vector* to = totals + r * vectors;
        UNROLLED for (int c = 0; c < C; c++) to[c] = overwrites ? sums[c] : to[c] + sums[c];
      });
}

template <bool IN_PAIRS>
__attribute__((noinline)) void outer(const Block& block, const Outer& shape) {
  const LaneReader<IN_PAIRS> reader(block);
  if (IN_PAIRS) reader.pack_left(shape, block.workspace + LARGEST_PANEL);
  split_into_panels(shape.vectors(), [&]<int C>(int first) {
    reader.pack_right(shape, first, C, block.workspace);
    outer_panel<IN_PAIRS, C>(block, shape, first, reader.deep);
  });
}

}  // namespace
