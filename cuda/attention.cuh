// What the attention kernels share.
//
// The host cuts a step into tasks: some queries against a range of positions. A thread block runs
// one task for one KV head with an online softmax. If that range is all that a token sees, the
// result goes straight to the output. Otherwise it is one of the token's *parts*, left in float32
// and undivided for `merge_parts`.
//
// No kernel loads K or V from outside its task's range, so what unused slots hold does not matter.
//
// Under a window, a task numbers positions as if those that none of its tokens sees had been cut
// out: first come the sink tokens, and then at once the window of its first token. Deterministic
// attention keeps the true positions instead, as tiles.cuh explains.
//
// The host defines KEY_DIM, VALUE_DIM, TOKENS_PER_BLOCK, IS_WINDOWED, IS_LATENT, IS_FP8,
// IS_DETERMINISTIC, and:
//   ELEMENT                 the type of queries and results, and of a pool that is not FP8
//   GROUP                   the number of query heads per KV head
//   KEY_WIDTH, VALUE_WIDTH  the elements of one load; every row starts at a multiple of them

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ptx.cuh>

using Element = ELEMENT;
#if IS_FP8
#include "fp8.cuh"
using Stored = Fp8;
#else
using Stored = Element;
#endif
static_assert(__is_trivial(Element) && __is_trivial(Stored), "so that {} makes zeros");

constexpr float LOG2_E = 1.4426950408889634f;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

// Tokens [first_token, first_token + num_tokens) attend to positions [begin, end) of a row.
struct Task {
  int row;
  int first_token;
  int num_tokens;  // 0 for an idle task, which only keeps a grid at a fixed size.
  int position;  // The first token sees no later position than this; each next token, one more.
  int begin;
  int end;
  int part;     // Which of its tokens' parts this is.
  int window;   // Sink tokens aside, a token sees no more positions than this.
  int skipped;  // How many positions were cut out after the sink tokens.

  int num_listed;  // For one token of a tree: how many listed_places it has, from index `begin` on.
};

struct AttentionArguments {
  const Task* decode_tasks;
  const Task* tiled_tasks;
  const int* part_starts;    // [tokens + 1]. A token that one task covers has no parts.
  const int* merged_tokens;  // The tokens that have parts. Any others are passed over.
  const int* listed_places;  // Null in a step without drafts.
  const int* block_table;
  const int* beam_table;
  const int* beam_starts;  // Null in a step without beams.
  long long block_table_stride;
  long long beam_table_stride;

  const Stored* pool;
  long long block_stride;
  const Element* queries;  // [tokens, query heads, KEY_DIM], each row aligned as a QueryPack.
  long long query_token_stride;
  long long query_head_stride;
  Element* output;     // [tokens, query heads, VALUE_DIM]
  float* parts;        // [parts, query heads, PART_FLOATS]
  const float* sinks;  // [query heads], or null.
  int num_kv_heads;
  int sink_tokens;
  float scale;  // With that of FP8 keys.
  float value_scale;
  float softcap;  // 0 for none.
};

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// ---- Loads

// What one load takes from a row of DIM elements.
template <typename T, int ROW_ELEMENTS, int LOAD_ELEMENTS>
struct Pack {
  using Type = T;
  static constexpr int DIM = ROW_ELEMENTS, WIDTH = LOAD_ELEMENTS;

  alignas(WIDTH * sizeof(T)) T elements[WIDTH];

  // Elements [dim, dim + WIDTH) of a row. Past its end there are zeros.
  __device__ static Pack load(const T* row, int dim) {
    if (dim >= DIM) return {};
    return *reinterpret_cast<const Pack*>(row + dim);
  }

  __device__ void store(T* row, int dim) const {
    if (dim < DIM) *reinterpret_cast<Pack*>(row + dim) = *this;
  }

  __device__ float operator[](int i) const { return static_cast<float>(elements[i]); }
};

// A latent's last ValuePack may reach into the rest of its key. Those sums are never stored.
using QueryPack = Pack<Element, KEY_DIM, KEY_WIDTH>;
using KeyPack = Pack<Stored, KEY_DIM, KEY_WIDTH>;
using ValuePack = Pack<Stored, VALUE_DIM, VALUE_WIDTH>;

// Turns a position as a task numbers it into the row's own.
__device__ inline int row_position(const AttentionArguments& args, const Task& task, int position) {
  return !IS_WINDOWED || position < args.sink_tokens ? position : position + task.skipped;
}

// Where one head's K and V of one token lie in the pool, in elements.
struct Place {
  long long key;
  long long value;
};

__device__ inline Place find_place(const AttentionArguments& args, int row, unsigned position,
                                   int kv_head) {
  const long long block =
      args.block_table[row * args.block_table_stride + position / TOKENS_PER_BLOCK];
  const int vectors = args.num_kv_heads * TOKENS_PER_BLOCK;
  const int vector = kv_head * TOKENS_PER_BLOCK + position % TOKENS_PER_BLOCK;
  const long long start = block * args.block_stride, key = start + vector * KEY_DIM;
  return {key, IS_LATENT ? key : start + (vectors * KEY_DIM + vector * VALUE_DIM)};
}

// The position from which a row reads through the indirection.
__device__ inline int find_beam_start(const AttentionArguments& args, const Task& task) {
  constexpr int NEVER = 0x7fffffff;
  return args.beam_starts ? args.beam_starts[task.row] : NEVER;
}

// The place of a row's position, which from `beam_start` on lies in the blocks of an ancestor.
__device__ inline Place find_beam_place(const AttentionArguments& args, int row, int beam_start,
                                        int position, int kv_head) {
  if (position >= beam_start)
    row = args.beam_table[row * args.beam_table_stride + (position - beam_start)];
  return find_place(args, row, position, kv_head);
}

// The place of a decode task's position `index`, through its list, its window and its beam.
__device__ inline Place find_decode_place(const AttentionArguments& args, const Task& task,
                                          int beam_start, int index, int kv_head) {
  const int position =
      task.num_listed ? args.listed_places[index] : row_position(args, task, index);
  return find_beam_place(args, task.row, beam_start, position, kv_head);
}

__device__ inline long long find_query(const AttentionArguments& args, int token, int head) {
  return token * args.query_token_stride + head * args.query_head_stride;
}

// ---- Softmax

// The score of a position that a query does not see. Its weight is exactly 0.
__device__ inline float masked() { return __int_as_float(0xff800000); }

// Turns dot products into scores. These are in base 2, the base of the hardware's exponential.
template <int N>
__device__ void to_scores(const AttentionArguments& args, float (&dots)[N]) {
  float scale = args.scale;
  if (args.softcap != 0) {
#pragma unroll
    for (int n = 0; n < N; ++n) dots[n] = tanhf(dots[n] * (args.scale / args.softcap));
    scale = args.softcap;
  }
#pragma unroll
  for (int n = 0; n < N; ++n) dots[n] *= scale * LOG2_E;
}

// A softmax in progress. A score's weight is 2^(score - peak), and `total` is their sum.
struct Softmax {
  float peak = -3.4e38f;  // Finite, so that a masked score less the peak is never NaN.
  float total = 0;

  // Lifts the peak to at least `score`. Returns the factor by which earlier weights shrink.
  __device__ float lift(float score) {
    const float lifted = fmaxf(peak, score), shrink = fast_exp2(peak - lifted);
    peak = lifted;
    total *= shrink;
    return shrink;
  }

  // Takes in a score that is no higher than the peak, `count` times. Returns its weight.
  __device__ float add(float score, float count = 1) {
    const float weight = fast_exp2(score - peak);
    total += weight * count;
    return weight;
  }
};

// Reductions over the lanes whose numbers differ only in the bits from LOW up to, not including,
// HIGH. The whole warp must call them, and each lane gets its result.
template <int LOW, int HIGH>
__device__ float lanes_sum(float x) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

template <int LOW, int HIGH>
__device__ float lanes_max(float x) {
#pragma unroll
  for (int bit = LOW; bit < HIGH; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

// ---- Results

// A part is the weighted sum of V, then its softmax's peak and total.
constexpr int PEAK = VALUE_DIM, TOTAL = VALUE_DIM + 1, PART_FLOATS = VALUE_DIM + 2;

// Writes a part, a dim at a time.
struct Part {
  float* floats;
  Softmax softmax;

  __device__ void store(int dim, float sum) const {
    floats[dim] = sum;
    if (dim == 0) {
      floats[PEAK] = softmax.peak;
      floats[TOTAL] = softmax.total;
    }
  }
};

// One dim of several parts together.
struct Merged {
  float sum = 0;
  Softmax softmax;

  __device__ void add(const float* part, int dim) {
    sum *= softmax.lift(part[PEAK]);
    sum += softmax.add(part[PEAK], part[TOTAL]) * part[dim];
  }
};

__device__ inline float* find_part(const AttentionArguments& args, long long part, int head) {
  return args.parts + (part * args.num_kv_heads * GROUP + head) * PART_FLOATS;
}

// Writes the output of a token's head, whose softmax is complete. Only here does its sink count.
struct Output {
  Element* row;
  float factor;

  __device__ Output(const AttentionArguments& args, long long token, int head, Softmax softmax)
      : row(args.output + (token * args.num_kv_heads * GROUP + head) * VALUE_DIM) {
    // A sink far above the peak makes the total infinite, and the output rightly 0.
    if (args.sinks) softmax.total += exp2f(args.sinks[head] * LOG2_E - softmax.peak);
    factor = args.value_scale / softmax.total;
  }

  __device__ void store(int dim, float sum) const { row[dim] = static_cast<Element>(sum * factor); }

  __device__ void store_pair(int dim, float first, float second) const {
    using Pair = Pack<Element, VALUE_DIM, 2>;
    Pair pair = {{static_cast<Element>(first * factor), static_cast<Element>(second * factor)}};
    pair.store(row, dim);
  }
};

// Writes what a task found for a token's head: a part if the token has any, or else the output.
struct Result {
  Output output;
  Part part;

  __device__ Result(const AttentionArguments& args, const Task& task, int token, int head,
                    Softmax softmax)
      : output(args, token, head, softmax), part{nullptr, softmax} {
    const int first_part = args.part_starts[token];
    if (first_part < args.part_starts[token + 1])
      part.floats = find_part(args, first_part + task.part, head);
  }

  __device__ void store(int dim, float sum) const {
    if (part.floats) {
      part.store(dim, sum);
    } else {
      output.store(dim, sum);
    }
  }

  // The same for an even dim and the next, if VALUE_DIM is even too.
  __device__ void store_pair(int dim, float first, float second) const {
    if (part.floats) {
      part.store(dim, first);
      part.store(dim + 1, second);
    } else {
      output.store_pair(dim, first, second);
    }
  }
};
