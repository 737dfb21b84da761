// Random numbers that follow from a key and a position, for the kernels of noise.py.

struct Bits {
  unsigned first, second;
};

// Half of a block of Philox4x32-10 (Salmon et al. 2011, "Parallel random numbers").
DEVICE Bits philox(Word key, unsigned position, unsigned input) {
  unsigned a = position, b = input, c = 0, d = 0, low = key, high = (unsigned long long)key >> 32;
  for (int round = 0; round < 10; round++, low += 0x9E3779B9u, high += 0xBB67AE85u) {
    const unsigned long long x = 0xD2511F53ull * a, y = 0xCD9E8D57ull * c;
    a = unsigned(y >> 32) ^ b ^ low, b = y, c = unsigned(x >> 32) ^ d ^ high, d = x;
  }
  return {a, b};
}

// The middles of 2^23 equal intervals, so that neither 0 nor 1 occurs.
DEVICE float to_unit(unsigned bits) { return ((bits >> 9) + 0.5f) * (1.0f / (1 << 23)); }

DEVICE unsigned long long to_long(Bits bits) {
  return (unsigned long long)bits.first << 32 | bits.second;
}

#define DISTRIBUTION(name, ...) DEVICE float name(Word key, int position, int input, __VA_ARGS__)

DISTRIBUTION(uniform, float low, float high) {
  const float value = low + to_unit(philox(key, position, input).first) * (high - low);
  return value < high ? value : low;  // Rounding may reach the end, which torch excludes.
}

DISTRIBUTION(normal, float mean, float deviation) {
  const Bits bits = philox(key, position, input);
  const float radius = sqrtf(-2 * logf(to_unit(bits.first)));
  return mean + deviation * radius * cosf(6.28318531f * to_unit(bits.second));
}

DISTRIBUTION(exponential, float rate) {
  return -logf(to_unit(philox(key, position, input).first)) / rate;
}

DISTRIBUTION(bernoulli, float probability) {
  return to_unit(philox(key, position, input).first) < probability;
}

DISTRIBUTION(integer, int low, int high) {
  return low + int(to_long(philox(key, position, input)) % (high - low));
}

// Each run of `length` positions gets the ranks of as many random numbers.
DISTRIBUTION(permutation, int length) {
  const unsigned long long own = to_long(philox(key, position, input));
  int rank = 0;
  for (int other = position / length * length, end = other + length; other < end; other++) {
    const unsigned long long bits = to_long(philox(key, other, input));
    rank += bits < own || (bits == own && other < position);
  }
  return rank;
}
