// The kernels that do a routine's actions between the graphs. encode.py lays out their commands.

struct Move {
  Word first_block, number, condition;
  Word unit;    // Each thread copies this many bytes.
  Word period;  // A gathered row repeats itself after this many bytes.
  // The rest is a `Transfer` of backends/transfers.py.
  char* target;
  const char* source;
  Word size, target_stride, source_stride;
  const Word* indices;
  Word n_indices, limit;
  const char* overflow;
  Word overflow_limit;
};

struct alignas(16) Chunk {
  int words[4];
};

// Does `number` moves that do not depend on one another. Each has some of the blocks.
KERNEL(move) {
  Word* frame = FRAME;
  const Move* moves = (const Move*)(frame + start);
  int low = 0;
  for (int high = number; high - low > 1;) {
    const int middle = (low + high) / 2;
    (moves[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const Move at = moves[low];
  const Word pass = frame[PASS];
  const Word byte = ((blockIdx.x - at.first_block) * BLOCK_SIZE + threadIdx.x) * at.unit;
  if (!is_active(frame, at.condition) || byte >= at.size * (at.indices ? at.n_indices : 1)) return;
  const char* from;
  if (at.indices) {
    const Word index = at.indices[pass * at.n_indices + byte / at.size];
    if (index < -at.overflow_limit || index >= at.limit) return stop(frame, at.number);
    from = index < 0 ? at.overflow + (-1 - index) * at.size : at.source + index * at.source_stride;
    from += byte % at.period;
  } else {
    from = at.source + pass % at.limit * at.source_stride + byte;
  }
  char* to = at.target + pass * at.target_stride + byte;
  if (at.unit == 16) {
    *(Chunk*)to = *(const Chunk*)from;
  } else if (at.unit == 4) {
    *(int*)to = *(const int*)from;
  } else {
    *to = *from;
  }
}

enum TestKind : Word { STOP, BRANCH, END_PASS };

// A test fires if any of its flags has the given value.
struct Test {
  TestKind kind;
  Word number, condition;
  const unsigned char* flags;
  Word size, value;
  Word branches;  // BRANCH sets this word of the frame if it fires, and the next one if not.
};

// One thread does `number` tests in turn.
KERNEL(test) {
  if (threadIdx.x) return;
  Word* frame = FRAME;
  for (const Test *at = (const Test*)(frame + start), *end = at + number; at < end; at++) {
    const bool active = is_active(frame, at->condition);
    bool fires = false;
    for (Word i = 0; active && i < at->size; i++) fires |= at->flags[i] == at->value;
    if (at->kind == STOP && fires) stop(frame, at->number);
    if (at->kind == BRANCH) frame[at->branches] = fires, frame[at->branches + 1] = active && !fires;
    if (at->kind == END_PASS && active) frame[RUNNING] = ++frame[PASS] < frame[END];
  }
}
