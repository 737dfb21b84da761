// The bfloat16 products of products.h on Intel's matrix unit (AMX).
//
// A tile register holds 16 vectors. One instruction adds left[r][k] * right[k] to sums[r] for all r
// and k, where each element of `left` and `right` is a pair of bfloat16 numbers. A test defines
// TILE_MODEL and supplies the instructions in software, so that any processor can check the rest.

#pragma once

#include "products.h"

#if defined(__AMX_TILE__) && defined(__AMX_BF16__) && defined(__AVX512F__) && defined(__linux__)
#define TILE_HARDWARE
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

#if defined(TILE_HARDWARE) && !defined(TILE_MODEL)

// These are not GCC's intrinsics, which do not tell the compiler what memory they read.
template <int T>
INLINE void load_tile(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}
template <int T>
INLINE void store_tile(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}
template <int T>
INLINE void clear_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}
template <int SUMS, int LEFT, int RIGHT>
INLINE void add_tile_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

// Gives each of the 8 tiles its largest shape: 16 rows of 64 bytes.
void configure_tiles() {
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config config{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  static_assert(sizeof config == 64);
  asm volatile("ldtilecfg %0" ::"m"(config));
}
void release_tiles() { asm volatile("tilerelease"); }

// Linux ends a process that uses a tile without having asked. One request covers all its threads.
bool request_tiles() {
  constexpr long ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
  return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

#endif
#if defined(TILE_HARDWARE) || defined(TILE_MODEL)

static_assert(WIDTH == 16);

// Where a tile is in memory. The stride from row to row is in bytes.
struct TileView {
  const void* start;
  int64_t stride;
};

// Adds the product of R x `steps` tiles and the panel to the R x C tiles at `sums`, or overwrites
// them. `left(r, step)` returns a tile's view. Tiles 0 to 3 hold the sums, 4 and 5 the left
// operand, and 6 and 7 the panel.
template <int R, int C>
INLINE void multiply_tiles(int steps, auto left, const Vector* panel, Vector* sums,
                           int64_t row_vectors, bool overwrites) {
  auto for_each_sum = [&](auto visit) {
    visit.template operator()<0>(sums);
    if (C == 2) visit.template operator()<1>(sums + 1);
    if (R == 2) visit.template operator()<2>(sums + WIDTH * row_vectors);
    if (R == 2 && C == 2) visit.template operator()<3>(sums + WIDTH * row_vectors + 1);
  };
  const int64_t stride = row_vectors * sizeof(Vector), panel_stride = C * sizeof(Vector);
  for_each_sum([&]<int T>(Vector* at) { overwrites ? clear_tile<T>() : load_tile<T>(at, stride); });
  for (int step = 0; step < steps; step++, panel += WIDTH * C) {
    const TileView upper = left(0, step);
    load_tile<4>(upper.start, upper.stride);
    load_tile<6>(panel, panel_stride);
    add_tile_product<0, 4, 6>();
    if (C == 2) load_tile<7>(panel + 1, panel_stride), add_tile_product<1, 4, 7>();
    if (R == 1) continue;
    const TileView lower = left(1, step);
    load_tile<5>(lower.start, lower.stride);
    add_tile_product<2, 5, 6>();
    if (C == 2) add_tile_product<3, 5, 7>();
  }
  for_each_sum([&]<int T>(Vector* at) { store_tile<T>(at, stride); });
}

// Calls `function<N>(first)` for groups of two tiles, and for one if `tiles` is odd.
INLINE void split_into_twos(int tiles, auto function) {
  for (int first = 0; first + 2 <= tiles; first += 2) function.template operator()<2>(first);
  if (tiles % 2) function.template operator()<1>(tiles - 1);
}

INLINE int count_tiles(int size) { return (size + WIDTH - 1) / WIDTH; }

void dense_on_tiles(const Block& block, const Dense& layer) {
  const float *weights = block.floats(layer.weights) + layer.offset,
              *bias = block.floats(layer.bias) + layer.bias_offset;
  const int depth = layer.inputs / 2, steps = count_tiles(depth);
  const int64_t V = block.vectors(), stride = layer.output_stride;
  Vector *panel = block.workspace, edge[WIDTH], sums[4 * WIDTH];
  // A tile that reaches past the end of the weights is copied, and padded with zeros.
  auto view_weights = [&](int row, int k) -> TileView {
    const float* start = weights + row * stride + k;
    const int rows = std::min(layer.outputs - row, WIDTH), size = std::min(depth - k, WIDTH);
    if (rows == WIDTH && size == WIDTH) return {start, 4 * stride};
    std::fill_n(edge, WIDTH, Vector{});
    for (int r = 0; r < rows; r++) memcpy(edge + r, start + r * stride, 4 * size);
    return {edge, sizeof(Vector)};
  };
  split_into_twos(V, [&]<int C>(int first) {
    Vector* registers = block.registers + first;
    const OutputWriter<C> write(layer, registers, V);
    pack_inputs<true, C>(layer, registers, V, panel);
    std::fill(panel + depth * C, panel + steps * WIDTH * C, Vector{});
    split_into_twos(count_tiles(layer.outputs), [&]<int R>(int tile) {
      const int row = tile * WIDTH, end = std::min(row + R * WIDTH, layer.outputs);
      auto left = [&](int r, int step) { return view_weights(row + r * WIDTH, step * WIDTH); };
      multiply_tiles<R, C>(steps, left, panel, sums, C, true);
      for (int r = row; r < end; r++) {
        const float offset = bias[int64_t(r) * layer.bias_stride];
        Vector outputs[C];
        UNROLLED for (int c = 0; c < C; c++) outputs[c] = sums[(r - row) * C + c] + offset;
        write(r, outputs);
      }
      write.finish(row, end);
    });
  });
}

void outer_on_tiles(const Block& block, const Outer& shape) {
  const LaneReader<true> reader(block);
  const int64_t deep = reader.deep, vectors = shape.vectors(), tiles = count_tiles(shape.rows);
  Vector *panel = block.workspace, *pairs = panel + LARGEST_PANEL;
  reader.pack_left(shape, pairs);
  std::fill(pairs + shape.rows * deep, pairs + tiles * WIDTH * deep, Vector{});
  split_into_twos(vectors, [&]<int C>(int first) {
    reader.pack_right(shape, first, C, panel);
    split_into_twos(tiles, [&]<int R>(int tile) {
      auto left = [&](int r, int step) -> TileView {
        return {pairs + (tile + r) * WIDTH * deep + step, deep * int64_t(sizeof(Vector))};
      };
      Vector* sums = block.sums + shape.sums + tile * WIDTH * vectors + first;
      multiply_tiles<R, C>(deep, left, panel, sums, vectors, block.is_first && shape.is_first);
    });
  });
}

// Returns whether the instructions give the exact product of two matrices of small integers.
bool do_tiles_multiply() {
  constexpr int SIZE = 2 * WIDTH;
  auto left = [](int r, int k) { return float((3 * r + 5 * k) % 11 - 5); };
  auto right = [](int k, int c) { return float((2 * k + 7 * c) % 13 - 6); };
  Vector lefts[SIZE], panel[SIZE], sums[2 * SIZE];
  for (int i = 0; i < SIZE; i++) {
    const int column = i % 2 * WIDTH;
    auto of_left = [&](int k) { return by_lane([&](int j) { return left(i, k + j); }); };
    auto of_right = [&](int k) { return by_lane([&](int j) { return right(k, column + j); }); };
    lefts[i] = pair(of_left(0), of_left(WIDTH));
    panel[i] = pair(of_right(i / 2), of_right(i / 2 + WIDTH));
  }
  auto view = [&](int r, int) { return TileView{lefts + r * WIDTH, sizeof(Vector)}; };
  configure_tiles();
  for (bool overwrites : {true, false}) multiply_tiles<2, 2>(1, view, panel, sums, 2, overwrites);
  release_tiles();
  for (int r = 0; r < SIZE; r++) {
    for (int c = 0; c < SIZE; c++) {
      float expected = 0;
      for (int k = 0; k < SIZE; k++) expected += 2 * left(r, k) * right(k, c);
      if (sums[2 * r + c / WIDTH][c % WIDTH] != expected) return false;
    }
  }
  return true;
}

// Only a process that computes in bfloat16 calls this, and so asks for the tiles.
bool can_use_tiles() {
  static const bool answer = request_tiles() && do_tiles_multiply();
  return answer;
}

#else

constexpr bool can_use_tiles() { return false; }
void configure_tiles() {}
void release_tiles() {}
void dense_on_tiles(const Block&, const Dense&) {}
void outer_on_tiles(const Block&, const Outer&) {}

#endif

// Configures this thread's tiles for as long as it exists, if they are wanted and can be used.
// Torch configures them differently, so they are not kept from one loop to the next.
class TileSession {
  const bool is_open;

 public:
  explicit TileSession(bool is_wanted) : is_open(is_wanted && can_use_tiles()) {
    if (is_open) configure_tiles();
  }
  ~TileSession() {
    if (is_open) release_tiles();
  }
};

void dense_bfloat16(const Block& block, const Dense& layer) {
  can_use_tiles() ? dense_on_tiles(block, layer) : dense<true>(block, layer);
}

void outer_bfloat16(const Block& block, const Outer& shape) {
  can_use_tiles() ? outer_on_tiles(block, shape) : outer<true>(block, shape);
}

}  // namespace
