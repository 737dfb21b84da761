// What every kernel uses. render.py puts lanes/operations.h before this, and the kernels after it.

typedef long long Word;
typedef float Vector;

#define DEVICE __device__ __forceinline__
#ifndef INFINITY  // NVRTC has no <math.h>.
#define INFINITY __int_as_float(0x7f800000)
#endif

// A frame holds a routine's state and the addresses of its tensors. It begins with these words.
enum { RUNNING, PASS, END, STOPPED_BY };

// All kernels have these arguments. Several runs may share a launch, with a frame for each.
//
//   stride     The number of words from one run's frame to the next.
//   start      Where in a frame the kernel's own data begins.
//   number     Identifies the launch if it stops the routine, or else counts its commands.
//   condition  The word of the frame that says whether to do anything in this pass.
#define KERNEL(name)                                          \
  extern "C" __global__ void __launch_bounds__(BLOCK_SIZE)    \
      name(Word* frames, Word stride, Word start, Word number, Word condition)
#define FRAME (frames + blockIdx.y * stride)

DEVICE bool is_active(const Word* frame, Word condition) {
  return frame[RUNNING] && frame[condition];
}

// Makes all later launches do nothing, until the host has looked at the frame.
DEVICE void stop(Word* frame, Word number) { frame[RUNNING] = 0, frame[STOPPED_BY] = number; }

// No launch writes what it reads, which `__ldg` lets the compiler rely on.
template <class Type>
DEVICE Type read(const Word* buffers, int buffer, int offset) {
  return __ldg((const Type*)__ldg(buffers + buffer) + offset);
}

template <class Type>
DEVICE void write(const Word* buffers, int buffer, int offset, float value) {
  ((Type*)__ldg(buffers + buffer))[offset] = (Type)value;
}

// The names that operations.h needs.
#define EXACT(name, ...) name##f(__VA_ARGS__)
#define MATH(name) name##f
#define MULTIPLY_ADD fmaf
DEVICE float absolute(float a) { return fabsf(a); }
DEVICE float to_float(bool truth) { return truth; }
DEVICE float larger(float a, float b) { return a > b || a != a ? a : b; }
DEVICE float smaller(float a, float b) { return a < b || a != a ? a : b; }
DEVICE float fast_tanh(float a) { return tanhf(a); }
DEVICE float fast_expm1(float a) { return expm1f(a); }

#define X(name, formula) \
  DEVICE float op_##name(bool& failed, float a, float b = 0, float c = 0) { return formula; }
ARITHMETIC(X)
#undef X

#define X(name, neutral, formula)                 \
  DEVICE float start_##name() { return neutral; } \
  DEVICE float fold_##name(float a, float b) { return formula; }
REDUCTIONS(X)
#undef X
