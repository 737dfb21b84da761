// Lets a C++ compiler build our CUDA source, and runs a launch's threads one after another.

#include <math.h>
#undef INFINITY

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __ldg(address) (*(address))

static struct {
  unsigned x, y;
} blockIdx, threadIdx;

static inline float __int_as_float(unsigned bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

typedef void Kernel(long long*, long long, long long, long long, long long);

// Visits the threads in steps of `step`, which must share no factor with their number.
extern "C" void launch(Kernel* kernel, long long blocks, long long replicas, long long block_size,
                       long long step, const long long* arguments) {
  const long long count = replicas * blocks * block_size;
  for (long long done = 0, thread = 0; done < count; done++, thread = (thread + step) % count) {
    threadIdx.x = thread % block_size;
    blockIdx.x = thread / block_size % blocks;
    blockIdx.y = thread / block_size / blocks;
    kernel((long long*)arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
  }
}
