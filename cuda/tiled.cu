// Attention for many queries over the same positions: a prefill, or the rows that share a prefix.
//
// This is the plain kernel, for any dtype, shape and GPU. A thread block takes TILE queries through
// the context, TILE positions at a time, with two matrix products: scores = Q K^T, and
// sums += weights V. The factors pass through two float32 tiles in shared memory, in slabs of TILE
// dims, so the shared memory is the same for every head size.
//
// The threads form a square. Each holds CELL queries: their scores at CELL positions, and their
// sums at CELL dims of each slab. A query lives in half a warp, which reduces by shuffles.
//
// The host defines TILED_THREADS, and launches a thread block per task, KV head and slice of its
// queries.

#include "tiles.cuh"

namespace tiled {

constexpr int CELL = 4;
constexpr int SIDE = TILE / CELL;
constexpr int VALUE_SLABS = ceil_div(VALUE_DIM, TILE);
constexpr int RESIDENT_BLOCKS = VALUE_SLABS <= 2 ? 2 : 1;  // As many as can keep their registers.
static_assert(SIDE * SIDE == TILED_THREADS && WARP % SIDE == 0, "the threads form a square");

// Four floats of padding put the same column of neighbouring rows in different banks.
struct Tile {
  alignas(16) float at[TILE][TILE + 4];
};

using Cell = float[CELL][CELL];

// A thread's place in the square, as the queries, positions and dims that it holds.
__device__ inline int own_query(int i) { return threadIdx.x / SIDE * CELL + i; }
__device__ inline int own_position(int j) { return j * SIDE + threadIdx.x % SIDE; }
__device__ inline int own_dim(int j) { return threadIdx.x % SIDE * CELL + j; }

__device__ inline float4 load4(const Tile& tile, int row, int column) {
  return *reinterpret_cast<const float4*>(&tile.at[row][column]);
}

// Fills a tile with a slab of the rows at `offsets`, and with zeros past the rows or their ends.
template <typename Pack>
__device__ void stage(Tile& tile, const typename Pack::Type* base, const long long* offsets,
                      int num_rows, int first_dim) {
  constexpr int PACKS = TILE / Pack::WIDTH;
#pragma unroll 4
  for (int i = 0; i < TILE * PACKS; i += TILED_THREADS) {
    const int row = (i + threadIdx.x) / PACKS, column = (i + threadIdx.x) % PACKS * Pack::WIDTH;
    Pack pack = {};
    if (row < num_rows) pack = Pack::load(base + offsets[row], first_dim + column);
#pragma unroll
    for (int e = 0; e < Pack::WIDTH; ++e) tile.at[row][column + e] = pack[e];
  }
}

// sum + a . b, fused even where the compiler is told to fuse nothing by itself.
__device__ inline float add_dot(float sum, float4 a, float4 b) {
  return __fmaf_rn(a.w, b.w, __fmaf_rn(a.z, b.z, __fmaf_rn(a.y, b.y, __fmaf_rn(a.x, b.x, sum))));
}

// dots += queries keys^T
__device__ inline void add_dots(Cell& dots, const Tile& queries, const Tile& keys, int num_dims) {
#pragma unroll 1  // Any more would spill registers.
  for (int dim = 0; dim < num_dims; dim += 4) {
    float4 k[CELL];
#pragma unroll
    for (int j = 0; j < CELL; ++j) k[j] = load4(keys, own_position(j), dim);
#pragma unroll
    for (int i = 0; i < CELL; ++i) {
      const float4 q = load4(queries, own_query(i), dim);
#pragma unroll
      for (int j = 0; j < CELL; ++j) dots[i][j] = add_dot(dots[i][j], q, k[j]);
    }
  }
}

// sums += weights values
__device__ inline void add_values(Cell& sums, const Tile& weights, const Tile& values,
                                  int num_positions) {
#pragma unroll 1  // Any more would spill registers.
  for (int position = 0; position < num_positions; position += 4) {
    float4 v[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) v[n] = load4(values, position + n, own_dim(0));
#pragma unroll
    for (int i = 0; i < CELL; ++i) {
      const float4 w = load4(weights, own_query(i), position);
      sums[i][0] = add_dot(sums[i][0], w, {v[0].x, v[1].x, v[2].x, v[3].x});
      sums[i][1] = add_dot(sums[i][1], w, {v[0].y, v[1].y, v[2].y, v[3].y});
      sums[i][2] = add_dot(sums[i][2], w, {v[0].z, v[1].z, v[2].z, v[3].z});
      sums[i][3] = add_dot(sums[i][3], w, {v[0].w, v[1].w, v[2].w, v[3].w});
    }
  }
}

// A thread's share of the results. The threads of a query agree on its peak, and each keeps the
// total of its own positions.
struct Results {
  Cell sums[VALUE_SLABS] = {};
  Softmax softmax[CELL];

  // Turns query `i`'s dot products into weights.
  __device__ void weigh(const AttentionArguments& args, int i, float (&scores)[CELL], Sight sight) {
    to_scores(args, scores);
    float peak = masked();
#pragma unroll
    for (int j = 0; j < CELL; ++j) {
      if (!sight.has(own_position(j))) scores[j] = masked();
      peak = fmaxf(peak, scores[j]);
    }
    const float shrink = softmax[i].lift(lanes_max<1, SIDE>(peak));
#pragma unroll
    for (int j = 0; j < CELL; ++j) {
      scores[j] = softmax[i].add(scores[j]);
#pragma unroll
      for (int slab = 0; slab < VALUE_SLABS; ++slab) sums[slab][i][j] *= shrink;
    }
  }

  __device__ void store(int i, const Result& result) const {
#pragma unroll
    for (int n = 0; n < VALUE_SLABS * CELL; ++n) {
      const int slab = n / CELL, j = n % CELL, dim = slab * TILE + own_dim(j);
      if (dim < VALUE_DIM) result.store(dim, sums[slab][i][j]);
    }
  }
};

extern "C" __global__ void __launch_bounds__(TILED_THREADS, RESIDENT_BLOCKS)
    attend_tiled(const AttentionArguments args) {
  __shared__ Tile left, right;  // Q and K, then weights and V.
  __shared__ long long query_offsets[TILE], key_offsets[TILE], value_offsets[TILE];

  const Assignment<TILE> work(args, blockIdx.x);
  const int num_queries = work.num_queries;
  if (num_queries <= 0) return;

  // A warp with no query only helps to stage. Its lanes agree on that, so shuffles stay whole.
  const int thread = threadIdx.x;
  const bool busy = thread / WARP * (WARP / SIDE * CELL) < num_queries;
  if (thread < num_queries)
    query_offsets[thread] = find_query(args, work.token(thread), work.head(thread));

  Results results;
  const int end = work.end();
  for (int begin = work.first_tile<TILE>(args); begin < end;
       begin = work.tile_from<TILE>(args, begin + TILE)) {
    // The previous offsets were last read before the barrier that ended the staging of V.
    const int num_positions = min(TILE, end - begin);
    if (thread < num_positions) {
      const Place place = work.place(args, begin + thread);
      key_offsets[thread] = place.key;
      value_offsets[thread] = place.value;
    }

    Cell scores = {};
#pragma unroll 1
    for (int dim = 0; dim < KEY_DIM; dim += TILE) {
      __syncthreads();  // The offsets are written, and nobody still reads the tiles.
      stage<QueryPack>(left, args.queries, query_offsets, num_queries, dim);
      stage<KeyPack>(right, args.pool, key_offsets, num_positions, dim);
      __syncthreads();  // Q and K are staged.
      if (busy) add_dots(scores, left, right, min(TILE, KEY_DIM - dim));
    }

    if (busy) {
#pragma unroll
      for (int i = 0; i < CELL; ++i)
        results.weigh(args, i, scores[i], work.sight(args, own_query(i), begin));
    }

#pragma unroll
    for (int slab = 0; slab < VALUE_SLABS; ++slab) {
      __syncthreads();  // Nobody still reads the tiles.
      if (slab == 0) {
#pragma unroll
        for (int n = 0; n < CELL * CELL; ++n)
          left.at[own_query(n / CELL)][own_position(n % CELL)] = scores[n / CELL][n % CELL];
      }
      stage<ValuePack>(right, args.pool, value_offsets, num_positions, slab * TILE);
      __syncthreads();  // The weights and V are staged.
      if (busy) add_values(results.sums[slab], left, right, num_positions);
    }
  }

#pragma unroll
  for (int i = 0; i < CELL; ++i) {
    const int query = own_query(i);
    results.softmax[i].total = lanes_sum<1, SIDE>(results.softmax[i].total);
    if (query < num_queries) results.store(i, work.result(args, query, results.softmax[i]));
  }
}

}  // namespace tiled
