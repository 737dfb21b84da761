// Runs the machine's AMX code on a software model of the tile instructions, and compares it with
// plain loops. All numbers are small integers, so the results must be exact. Each array has the
// size that encode.py reserves, so that the address sanitizer notices an access beyond it.

#define TILE_MODEL
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "vectors.h"

namespace {

// The instructions, as Intel's manual defines them for tiles of 16 rows of 64 bytes.
float tiles[8][16][16];
bool is_configured = false;

void require(bool holds, const char* claim) {
  if (!holds) puts(claim), exit(1);
}
void configure_tiles() { is_configured = true; }
void release_tiles() { is_configured = false; }
bool request_tiles() { return true; }

template <int T>
auto& tile() {
  require(is_configured, "The tiles are not configured.");
  return tiles[T];
}
template <int T>
void load_tile(const void* from, int64_t stride) {
  for (int r = 0; r < 16; r++) memcpy(tile<T>()[r], (const char*)from + r * stride, 64);
}
template <int T>
void store_tile(void* to, int64_t stride) {
  for (int r = 0; r < 16; r++) memcpy((char*)to + r * stride, tile<T>()[r], 64);
}
template <int T>
void clear_tile() {
  memset(tile<T>(), 0, 16 * 64);
}

float unpack(const float& pair, int half) {
  uint32_t bits;
  memcpy(&bits, &pair, 4);
  bits = bits >> (16 * half) << 16;
  float number;
  memcpy(&number, &bits, 4);
  return number;
}

template <int SUMS, int LEFT, int RIGHT>
void add_tile_product() {
  static_assert(SUMS != LEFT && SUMS != RIGHT && LEFT != RIGHT);
  auto &sums = tile<SUMS>(), &left = tile<LEFT>(), &right = tile<RIGHT>();
  for (int m = 0; m < 16; m++)
    for (int k = 0; k < 16; k++)
      for (int n = 0; n < 16; n++)
        for (int half : {0, 1})
          sums[m][n] += unpack(left[m][k], half) * unpack(right[k][n], half);
}

}  // namespace

#include "tiles.h"

namespace {

float draw() { return rand() % 9 - 4; }
int pad(int size) { return (size + 15) / 16 * 16; }

// Memory that the code has not written holds NaN, and so do the lanes that are padding.
std::vector<Vector> allocate(int size) { return std::vector<Vector>(size, splat(NAN)); }

struct Registers {
  Registers(int size, int lanes) : V(pad(lanes) / 16), memory(allocate(size * V)) {
    for (int number = 0; number < size; number++)
      for (int lane = 0; lane < lanes; lane++) at(number, lane) = draw();
  }
  float& at(int number, int lane) { return ((float*)&memory[number * V])[lane]; }

  int V;
  std::vector<Vector> memory;
};

void check_dense(int inputs, int outputs, int lanes) {
  const int depth = inputs / 2, last = inputs + 2 * outputs - 1;
  std::vector<float> weights(outputs * depth), bias(outputs);
  for (float& both : weights) both = pair(splat(draw()), splat(draw()))[0];
  for (float& each : bias) each = draw();
  std::vector<int32_t> table{inputs, outputs, 0, 0, 1, depth, 1, 0, 1, TANH_BACKWARD};
  for (int i = 0; i <= last; i++) table.push_back(last - i);
  void* buffers[] = {weights.data(), bias.data()};
  Registers registers(last + 1, lanes);
  auto workspace = allocate(pad(inputs) * BLOCK);
  const Plan plan{.buffers = buffers};
  const Block block{plan, nullptr, workspace.data(), registers.memory.data(), 0, lanes, true};
  dense_bfloat16(block, *(const Dense*)table.data());
  for (int r = 0; r < outputs; r++) {
    for (int lane = 0; lane < lanes; lane++) {
      float sum = bias[r], y = registers.at(last - inputs - r, lane);
      for (int k = 0; k < inputs; k++)
        sum += unpack(weights[r * depth + k % depth], k / depth) * registers.at(last - k, lane);
      require(registers.at(outputs - 1 - r, lane) == sum * (1 - y * y), "A layer is wrong.");
    }
  }
}

void check_outer(int rows, int columns, int lanes) {
  const int last = rows + columns - 1;
  std::vector<int32_t> table{rows, columns, 0, true};
  for (int i = 0; i <= last; i++) table.push_back(last - i);
  Registers registers(last + 1, lanes);
  auto sums = allocate(pad(rows) * pad(columns) / 16);
  auto workspace = allocate(BLOCK * BLOCK * 16 + pad(rows) * BLOCK / 2);
  const Plan plan{};
  for (bool is_first : {true, false}) {
    Vector* memory = registers.memory.data();
    const Block block{plan, sums.data(), workspace.data(), memory, 0, lanes, is_first};
    outer_bfloat16(block, *(const Outer*)table.data());
  }
  for (int r = 0; r < rows; r++) {
    for (int c = 0; c < columns; c++) {
      float sum = 0;
      for (int lane = 0; lane < lanes; lane++)
        sum += 2 * registers.at(last - r, lane) * registers.at(columns - 1 - c, lane);
      require(((float*)sums.data())[r * pad(columns) + c] == sum, "A gradient is wrong.");
    }
  }
}

}  // namespace

int main() {
  require(can_use_tiles(), "The self-test fails.");
  const TileSession session(true);
  for (int lanes : {1, 16, 25, 48, 50, 64})
    for (int a : {16, 18, 32, 64, 72})
      for (int b : {1, 16, 17, 48, 64}) check_dense(a, b, lanes), check_outer(b, a, lanes);
}
