#pragma once

struct __nv_bfloat16 {
  unsigned short bits;

  __nv_bfloat16() = default;

  // Rounds to the nearest, and ties to even.
  explicit __nv_bfloat16(float x) {
    const unsigned wide = __builtin_bit_cast(unsigned, x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }

  explicit operator float() const { return __builtin_bit_cast(float, unsigned{bits} << 16); }
};
