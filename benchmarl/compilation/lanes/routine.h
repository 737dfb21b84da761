// Runs a routine (see runtime/routine.py) that backends/cpu/routine.py has encoded as commands.
// machine.cpp includes this file after it has defined `Plan` and `run`.

#include <chrono>

namespace {

enum CommandKind : int64_t {
  COPY, GATHER, RUN, CALL, STOP_UNLESS, STOP_IF, SKIP_UNLESS, CALL_PYTHON
};

// The meaning of the fields depends on the kind. Sizes and strides are in bytes.
struct Command {
  CommandKind kind;
  char* target;           // CALL: the function.
  const char* source;     // RUN: the plan. CALL: the function's argument.
  int64_t size;           // Of the copy, of one gathered row, or of the flags. RUN: the first loop.
  int64_t target_stride;  // From one pass to the next.
  int64_t source_stride;  // From one pass to the next, or from one row to the next in a gather.
  const int64_t* indices;
  int64_t count;  // Of the indices in a pass, or of the commands to skip. RUN: the end of the loops.
  int64_t limit;  // The number of rows in the source.
  const char* overflow;  // The rows that a gather's negative indices stand for, and their number.
  int64_t overflow_limit;
};

struct Position {
  int64_t pass, command;
};

// Fewer rows than this are gathered faster by one thread.
constexpr int64_t MIN_PARALLEL_ROWS = 256;
// Rows are requested from memory this many rows before they are copied.
constexpr int64_t PREFETCH_DISTANCE = 16;
// Python handles signals only between calls, so a call ends after the pass that exceeds this.
constexpr std::chrono::milliseconds LONGEST_CALL{100};

// With a `SIZE` that is known here, a row is copied by one move in place of a call.
template <int SIZE>
void gather_rows(const Command& at, const int64_t* indices, int64_t first, int64_t end) {
  const int64_t size = SIZE ? SIZE : at.size;
  const char *source = at.source, *overflow = at.overflow;
  char* target = at.target;
  auto row = [=, stride = at.source_stride](int64_t index) {
    return index < 0 ? overflow + (-1 - index) * size : source + index * stride;
  };
  for (int64_t i = first; i < end; i++) {
    const char* later = row(indices[std::min(i + PREFETCH_DISTANCE, end - 1)]);
    for (int64_t line = 0; line < std::min<int64_t>(size, 512); line += 64)
      __builtin_prefetch(later + line);
    memcpy(target + i * size, row(indices[i]), size);
  }
}

// Returns false, and copies nothing, if an index is out of range.
bool gather(const Command& at, int64_t pass, int threads) {
  const int64_t* indices = at.indices + pass * at.count;
  bool is_in_range = true;
  for (int64_t i = 0; i < at.count; i++)
    is_in_range &= (-at.overflow_limit <= indices[i]) & (indices[i] < at.limit);
  if (!is_in_range) return false;
  const auto copy = at.size == 1    ? gather_rows<1>
                    : at.size == 4  ? gather_rows<4>
                    : at.size == 8  ? gather_rows<8>
                    : at.size == 12 ? gather_rows<12>
                    : at.size == 16 ? gather_rows<16>
                    : at.size == 32 ? gather_rows<32>
                                    : gather_rows<0>;
  if (threads == 1 || at.count < MIN_PARALLEL_ROWS) return copy(at, indices, 0, at.count), true;
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int t = 0; t < threads; t++)
    copy(at, indices, at.count * t / threads, at.count * (t + 1) / threads);
  return true;
}

// Does one command. Returns how many commands to advance by, or 0 to return to Python.
int64_t perform(const Command& at, int64_t pass, int threads) {
  auto has_flag = [&](char value) { return memchr(at.source, value, at.size) != nullptr; };
  switch (at.kind) {
    case COPY:
      memmove(at.target + pass * at.target_stride, at.source + pass % at.limit * at.source_stride,
              at.size);
      return 1;
    case GATHER: return gather(at, pass, threads);
    case RUN: return run(reinterpret_cast<const Plan*>(at.source), at.size, at.count);
    case CALL: return reinterpret_cast<bool (*)(const void*)>(at.target)(at.source);
    case STOP_UNLESS: return !has_flag(false);
    case STOP_IF: return !has_flag(true);
    case SKIP_UNLESS: return has_flag(true) ? 1 : 1 + at.count;
    default: return 0;
  }
}

}  // namespace

// Advances `position` toward the pass `end`. Returns false if it rests at a command that has
// failed, asks to stop, or needs Python.
extern "C" bool run_routine(const Command* commands, int64_t count, Position* position, int64_t end,
                            int threads) {
  const auto deadline = std::chrono::steady_clock::now() + LONGEST_CALL;
  while (position->pass < end) {
    while (position->command < count) {
      const int64_t advance = perform(commands[position->command], position->pass, threads);
      if (advance == 0) return false;
      position->command += advance;
    }
    *position = {position->pass + 1, 0};
    if (std::chrono::steady_clock::now() > deadline) break;
  }
  return true;
}
