// Loops over time (see backends/cpu/scan.py), and the matrix product that their steps need.
// machine.cpp includes this file after routine.h.

namespace {

// The start of a matrix in one of a plan's buffers.
struct Place {
  int64_t buffer, offset;
};

// Memory that the next time step will use. It starts `distance` bytes from where a buffer is now.
struct Upcoming {
  int64_t buffer, distance, lines;
};

// result = left @ right + bias, in memory. Unlike `dense`, it fills its vectors with columns, so it
// is fast for a few rows too. `result` and the rows of `left` are contiguous.
struct RowProduct {
  float* const* buffers;
  Place result, left, right, bias;  // Without a bias, its buffer is negative.
  // `right` and `bias` as panels of PANEL vectors. Each has the bias, and then `depth` rows.
  Vector* packed;
  int64_t rows, depth, columns;
  int64_t left_stride, depth_stride, column_stride, bias_stride;
  const Upcoming* upcoming;
  int64_t n_upcoming;

  float* find(Place place) const { return buffers[place.buffer] + place.offset; }
};

constexpr int PANEL = 3, PANEL_ROWS = TILE / PANEL;

// Requests a product's upcoming memory, a few cache lines at a time. The product itself needs only
// what is in the cache, so the transfers cost no time.
class Prefetcher {
  float* const* buffers;
  const Upcoming *next, *end;
  const char* line = nullptr;
  int64_t left = 0, at_once = 0;

 public:
  static constexpr int64_t INTERVAL = 16;  // The depth that is summed between two requests.

  explicit Prefetcher(const RowProduct& at)
      : buffers(at.buffers), next(at.upcoming), end(next + at.n_upcoming) {
    auto count = [](int64_t size, int64_t part) { return (size + part - 1) / part; };
    for (const Upcoming* each = next; each < end; each++) at_once += each->lines;
    at_once = count(at_once, count(at.rows, PANEL_ROWS) * count(at.columns, PANEL * WIDTH) *
                                 count(at.depth, INTERVAL));
  }

  INLINE void request() {
    if (left <= 0 && next < end) {
      line = reinterpret_cast<const char*>(buffers[next->buffer]) + next->distance;
      left = next++->lines;
    }
    for (int64_t i = std::min(at_once, left); i > 0; i--, left--, line += 64)
      __builtin_prefetch(line, 0, 2);
  }
};

// GCC would otherwise load the vector again in each multiplication, and so be bound by loads.
INLINE Vector load_once(const Vector* from) {
  Vector loaded = *from;
#if defined(__AVX__)
  asm("" : "+v"(loaded));
#endif
  return loaded;
}

// Computes R rows from `row` on, in the V vectors of a panel that starts at `column`.
template <int R, int V>
__attribute__((noinline)) void multiply_panel(const RowProduct& at, int64_t row, int64_t column,
                                              const Vector* panel, Prefetcher& prefetcher) {
  const float* left = at.find(at.left) + row * at.left_stride;
  const int64_t stride = at.left_stride, depth = at.depth;
  Vector sums[R][V];
  UNROLLED for (int r = 0; r < R; r++) {
    UNROLLED for (int v = 0; v < V; v++) sums[r][v] = panel[v];
  }
  auto add_row = [&](int64_t k) __attribute__((always_inline)) {
    Vector weights[V];
    UNROLLED for (int v = 0; v < V; v++) weights[v] = load_once(panel + (k + 1) * V + v);
    UNROLLED for (int r = 0; r < R; r++) {
      const Vector factor = splat(left[r * stride + k]);
      UNROLLED for (int v = 0; v < V; v++) sums[r][v] = factor * weights[v] + sums[r][v];
    }
  };
  int64_t k = 0;
  while (k + Prefetcher::INTERVAL <= depth) {
    prefetcher.request();
    _Pragma("GCC unroll 2") for (int i = 0; i < Prefetcher::INTERVAL; i++) add_row(k++);
  }
  while (k < depth) add_row(k++);
  float* result = at.find(at.result) + row * at.columns + column;
  const int64_t last_size = std::min<int64_t>(at.columns - column - (V - 1) * WIDTH, WIDTH);
  UNROLLED for (int r = 0; r < R; r++) {
    float* to = result + r * at.columns;
    UNROLLED for (int v = 0; v < V; v++) {
      const Vector sum = sums[r][v];
      if (v < V - 1 || last_size == WIDTH) {
        memcpy(to + v * WIDTH, &sum, sizeof sum);
      } else {
        for (int i = 0; i < last_size; i++) to[v * WIDTH + i] = sum[i];
      }
    }
  }
}

// Computes the rows from `row` on, R at a time and then the rest at once.
template <int V, int R = PANEL_ROWS>
INLINE void multiply_rows(const RowProduct& at, int64_t row, int64_t column, const Vector* panel,
                          Prefetcher& prefetcher) {
  for (; row + R <= at.rows; row += R) multiply_panel<R, V>(at, row, column, panel, prefetcher);
  if constexpr (R > 1) multiply_rows<V, R - 1>(at, row, column, panel, prefetcher);
}

// Calls `visit(column, panel, vectors)` for each panel.
INLINE void visit_panels(const RowProduct& at, auto visit) {
  Vector* panel = at.packed;
  for (int64_t column = 0; column < at.columns; column += PANEL * WIDTH) {
    const int vectors = std::min<int64_t>((at.columns - column + WIDTH - 1) / WIDTH, PANEL);
    visit(column, panel, vectors);
    panel += (at.depth + 1) * vectors;
  }
}

// The commands of a routine, and how many passes to do.
struct Passes {
  const Command* commands;
  int64_t n_commands, count;
};

// Thread t does the entries of `passes` from `bounds[t]` up to `bounds[t + 1]`.
struct Scan {
  const Passes* passes;
  const int64_t* bounds;
  int64_t shares, threads;
};

bool run_share(const Scan& scan, int share) {
  const FlushSubnormals flushed;
  for (int64_t i = scan.bounds[share]; i < scan.bounds[share + 1]; i++) {
    const Passes& at = scan.passes[i];
    for (int64_t n = 0; n < at.count; n++)
      for (int64_t c = 0; c < at.n_commands; c++)
        if (!perform(at.commands[c], n, 1)) return false;
  }
  return true;
}

}  // namespace

extern "C" {

bool pack_row_product(const RowProduct* product) {
  const RowProduct at = *product;
  visit_panels(at, [&](int64_t column, Vector* panel, int vectors) {
    const int64_t size = std::min<int64_t>(at.columns - column, vectors * WIDTH);
    auto copy_row = [&](int64_t k, const float* from, int64_t stride) {
      float* to = reinterpret_cast<float*>(panel + k * vectors);
      for (int64_t i = 0; i < size; i++) to[i] = from[(column + i) * stride];
    };
    if (at.bias.buffer >= 0) copy_row(0, at.find(at.bias), at.bias_stride);
    for (int64_t k = 0; k < at.depth; k++)
      copy_row(k + 1, at.find(at.right) + k * at.depth_stride, at.column_stride);
  });
  return true;
}

bool run_row_product(const RowProduct* product) {
  const FlushSubnormals flushed;
  const RowProduct at = *product;
  multiply_adds += at.rows * at.depth * at.columns;
  Prefetcher prefetcher(at);
  visit_panels(at, [&](int64_t column, const Vector* panel, int vectors) {
    if (vectors == 3) multiply_rows<3>(at, 0, column, panel, prefetcher);
    if (vectors == 2) multiply_rows<2>(at, 0, column, panel, prefetcher);
    if (vectors == 1) multiply_rows<1>(at, 0, column, panel, prefetcher);
  });
  return true;
}

bool run_scan(const Scan* scan) {
  if (scan->shares == 1) return run_share(*scan, 0);
  bool succeeded = true;
#pragma omp parallel for num_threads(scan->threads) schedule(static) reduction(& : succeeded)
  for (int share = 0; share < scan->shares; share++) succeeded &= run_share(*scan, share);
  return succeeded;
}
}
