// The CUDA language, as far as the kernels use it, for g++. driver.cpp runs the threads.

#pragma once

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { unsigned x; };

// What a lane shows to the others of its warp.
struct Posted { unsigned words[6]; };

// What the driver finds under the name `entry_KERNEL`.
struct Entry {
  void (*run)(const void* arguments);
  unsigned threads;
  char* shared_begin;
  char* shared_end;
};

extern "C" {
extern Index threadIdx, blockIdx;
void emulate_barrier(int line);
float emulate_shuffle(unsigned mask, float value, int partner_bits, int line);
// Returns what the 32 lanes have posted, until the next exchange.
const Posted* emulate_exchange(Posted own, int line);
// Posts the A and B of `mma.sync`, and returns the 16 x 8 product.
const float* emulate_product(Posted own, bool is_half, int line);
void emulate_start_copy(uint4* to, uint4 bytes);
void emulate_commit_copies();
// Completes all groups of copies but the newest `pending_groups`.
void emulate_finish_copies(unsigned pending_groups);
void* emulate_dynamic_shared();
float exp2f(float) noexcept;
float expf(float) noexcept;
float logf(float) noexcept;
double log(double) noexcept;
double ceil(double) noexcept;
float sqrtf(float) noexcept;
float tanhf(float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;

// The linker's marks around a program's static variables, which are its shared memory.
__attribute__((visibility("hidden"))) extern char __bss_start[], _end[];
}

#define __syncthreads() emulate_barrier(__LINE__)
#define __shfl_xor_sync(mask, value, bits) emulate_shuffle(mask, value, bits, __LINE__)
#define __syncwarp() emulate_exchange({}, __LINE__)
#define __shfl_sync(mask, value, lane) emulate_broadcast<mask>(value, lane, __LINE__)

template <unsigned MASK>
long long emulate_broadcast(long long value, unsigned lane, int line) {
  static_assert(MASK == 0xffffffff, "a partial shuffle");
  const Posted* lanes = emulate_exchange({{unsigned(value), unsigned(value >> 32)}}, line);
  return lanes[lane % 32].words[0] | static_cast<unsigned long long>(lanes[lane % 32].words[1]) << 32;
}

// Byte `n` of the result is the byte of `y:x` that nibble `n` of the selector names.
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
  const unsigned long long bytes = x | static_cast<unsigned long long>(y) << 32;
  unsigned result = 0;
  for (int n = 0; n < 4; ++n) result |= (bytes >> (selector >> 4 * n & 7) * 8 & 0xff) << 8 * n;
  return result;
}

#define __fmaf_rn(a, b, c) ((a) * (b) + (c))  // It rounds twice, as all else here does.

inline float rsqrtf(float x) { return 1 / sqrtf(x); }

template <typename T>
T min(T a, T b) { return a < b ? a : b; }

template <typename T>
T max(T a, T b) { return a < b ? b : a; }

// A fiber runs undisturbed until its next shuffle or barrier.
template <typename T>
T atomicExch(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

template <typename T>
T atomicAdd(T* address, T value) { return atomicExch(address, *address + value); }

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
