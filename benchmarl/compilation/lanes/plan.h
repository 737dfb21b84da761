// A plan as backends/cpu/encode.py lays it out, and the block of lanes that a thread works on.

#pragma once

#include "vectors.h"

namespace {

// The number of vectors in one register. Loops without matrix products may have longer registers,
// so that each instruction is decoded less often.
constexpr int BLOCK = 4, LONG_BLOCK = WIDTH == 16 ? 8 : 16;

struct Instruction {
  int32_t operation, out, a, b, c;
};

// One pass over the lanes. The instructions in [first, totals) run for each block. Those in
// [totals, end) run once afterwards, and write out the reductions.
struct FusedLoop {
  int32_t lanes, first, totals, end, is_parallel, has_long_blocks, uses_bfloat16;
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

// The lanes that one thread processes together: `count` lanes, starting at lane `start`. The rest
// of the last vector is padding, and repeats the last lane.
struct Block {
  const Plan& plan;
  Vector *sums, *workspace, *registers;
  int start, count;
  bool is_first;  // Of this thread's blocks in the loop.

  int vectors() const { return (count + WIDTH - 1) / WIDTH; }
  const float* floats(int buffer) const { return static_cast<const float*>(plan.buffers[buffer]); }
};

}  // namespace
