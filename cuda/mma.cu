// What tiled.cu does, on tensor cores and in the manner of FlashAttention-2.
//
// A thread block takes MMA_QUERIES queries through the context, MMA_POSITIONS positions at a time.
// Q, K and V lie in shared memory as 16-bit elements. V is on its way there while scores = Q K^T is
// computed, and the next K during sums += weights V. Scores, weights and sums stay in registers.
//
// Each warp has queries of its own, in *bands* of 16, and uses all that it loads of K and V for
// each band. A lane has two queries of a band, and of each it has two positions or dims in every
// eight. So a query lives in four lanes, which reduce by shuffles.
//
// The host defines TILED_THREADS, SHARED_BYTES and the constants that start with MMA. It launches a
// thread block per task, KV head, slice of its queries and MMA_VALUE_DIM dims of V. Those are all
// the dims, unless a latent's sums would not fit in registers.

#include "tiles.cuh"

namespace mma {

constexpr int BAND = 16;
constexpr int QUERIES = MMA_QUERIES, POSITIONS = MMA_POSITIONS, DIMS = MMA_VALUE_DIM;
constexpr int WARP_QUERIES = QUERIES / (TILED_THREADS / WARP), BANDS = WARP_QUERIES / BAND;
constexpr int VALUE_SLICES = VALUE_DIM / DIMS;
constexpr int CHUNK = 8;  // The elements of one copy.
static_assert(sizeof(Element) == 2 && KEY_WIDTH == CHUNK && VALUE_WIDTH == CHUNK, "rows align");
static_assert(KEY_DIM % 16 == 0 && DIMS % 16 == 0 && VALUE_DIM % DIMS == 0, "no product is ragged");

// ---- Shared memory

template <typename T>
__device__ void start_chunk(Element* to, const T* from) {
  if constexpr (sizeof(T) == sizeof(Element)) {
    start_copy(to, from);
  } else {  // FP8 passes through registers, and is exact in either 16-bit type.
    const auto x = Pack<T, CHUNK, CHUNK>::load(from, 0);
    const auto pair = [&](int i) { return pack_pair<Element>(x[i], x[i + 1]); };
    *reinterpret_cast<uint4*>(to) = {pair(0), pair(2), pair(4), pair(6)};
  }
}

// A chunk of padding puts the eight rows of a matrix in different banks.
template <int ROWS, int COLUMNS>
struct Tile {
  alignas(16) Element at[ROWS][COLUMNS + CHUNK];

  // Starts to copy each row from `source(row)`. Eight neighbouring threads take a cache line.
  template <typename Source>
  __device__ void start_filling(Source source) {
    constexpr int LANES = 8;
#pragma unroll
    for (int first_row = 0; first_row < ROWS; first_row += TILED_THREADS / LANES) {
      const int row = first_row + threadIdx.x / LANES;
      const auto* from = source(row);
#pragma unroll
      for (int first_column = 0; first_column < COLUMNS; first_column += LANES * CHUNK) {
        const int column = first_column + threadIdx.x % LANES * CHUNK;
        if (column < COLUMNS) start_chunk(&at[row][column], from + column);
      }
    }
  }

  // Loads 16 x 16 elements as four matrices: upper left, lower left, upper right and lower right.
  template <bool TRANSPOSED = false>
  __device__ void load(unsigned (&matrices)[4], int row, int column) const {
    const int lane = threadIdx.x % WARP;
    load_matrices<TRANSPOSED>(matrices, &at[row + lane % 16][column + lane / 16 * 8]);
  }
};

struct Shared {
  Tile<QUERIES, KEY_DIM> queries;
  Tile<POSITIONS, KEY_DIM> keys;
  Tile<POSITIONS, DIMS> values;
  Place places[2][POSITIONS];  // Those of even tiles, and those of odd ones.
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host knows the size");

// ---- Registers

// The position or dim of a lane's first score or sum, and how far its `i`-th lies from that.
__device__ inline int own_column() { return threadIdx.x % 4 * 2; }
__device__ constexpr int distance(int i) { return i / 2 * 8 + i % 2; }

// A lane's share of the work for one query. The four lanes agree on its peak, and each keeps the
// total of its own positions.
struct Query {
  static constexpr int SCORES = POSITIONS / 4, SUMS = DIMS / 4;

  float scores[SCORES];
  float sums[SUMS] = {};
  Softmax softmax;

  // `sight` counts from the lane's own column.
  __device__ void mask(Sight sight) {
#pragma unroll
    for (int i = 0; i < SCORES; ++i)
      if (!sight.has(distance(i))) scores[i] = masked();
  }

  // Turns the scores into weights.
  __device__ void weigh() {
    float peak = masked();
#pragma unroll
    for (int i = 0; i < SCORES; ++i) peak = fmaxf(peak, scores[i]);
    const float shrink = softmax.lift(lanes_max<1, 4>(peak));
#pragma unroll
    for (int i = 0; i < SCORES; ++i) scores[i] = softmax.add(scores[i]);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[i] *= shrink;
  }

  // The matrix of the weights of eight positions.
  __device__ unsigned weights(int position) const {
    return pack_pair<Element>(scores[position / 4], scores[position / 4 + 1]);
  }

  __device__ void store(const Result& result, int first_dim) const {
#pragma unroll
    for (int i = 0; i < SUMS; i += 2)
      result.store_pair(first_dim + own_column() + distance(i), sums[i], sums[i + 1]);
  }
};

// A lane's queries: for each band, one of its upper half and one of its lower half.
constexpr int OWN_QUERIES = 2 * BANDS;
using Queries = Query[OWN_QUERIES];

__device__ inline int warps_first_query() { return threadIdx.x / WARP * WARP_QUERIES; }

__device__ inline int own_query(int i) {
  return warps_first_query() + i * 8 + threadIdx.x % WARP / 4;
}

__device__ inline void clear_scores(Queries& own) {
#pragma unroll
  for (int n = 0; n < OWN_QUERIES * Query::SCORES; ++n)
    own[n / Query::SCORES].scores[n % Query::SCORES] = 0;
}

// scores += Q K^T
__device__ inline void add_dots(Queries& own, const Shared& shared) {
#pragma unroll 8
  for (int dim = 0; dim < KEY_DIM; dim += 16) {
    unsigned q[BANDS][4], k[4];
#pragma unroll
    for (int b = 0; b < BANDS; ++b) shared.queries.load(q[b], warps_first_query() + b * BAND, dim);
#pragma unroll
    for (int position = 0; position < POSITIONS; position += 16) {
      shared.keys.load(k, position, dim);
#pragma unroll
      for (int b = 0; b < BANDS; ++b) {
        float* upper = own[2 * b].scores + position / 4;
        float* lower = own[2 * b + 1].scores + position / 4;
        multiply_add<Element>(upper, lower, q[b], k[0], k[2]);
        multiply_add<Element>(upper + 2, lower + 2, q[b], k[1], k[3]);
      }
    }
  }
}

// sums += weights V
__device__ inline void add_values(Queries& own, const Shared& shared) {
#pragma unroll
  for (int position = 0; position < POSITIONS; position += 16) {
    unsigned w[BANDS][4], v[4];
#pragma unroll
    for (int n = 0; n < BANDS * 4; ++n)
      w[n / 4][n % 4] = own[n / 4 * 2 + n % 2].weights(position + n % 4 / 2 * 8);
#pragma unroll
    for (int dim = 0; dim < DIMS; dim += 16) {
      shared.values.load<true>(v, position, dim);
#pragma unroll
      for (int b = 0; b < BANDS; ++b) {
        float* upper = own[2 * b].sums + dim / 4;
        float* lower = own[2 * b + 1].sums + dim / 4;
        multiply_add<Element>(upper, lower, w[b], v[0], v[1]);
        multiply_add<Element>(upper + 2, lower + 2, w[b], v[2], v[3]);
      }
    }
  }
}

// Turns the dot products of the tile at `begin` into weights. Most tiles need no mask.
__device__ inline void weigh(Queries& own, const AttentionArguments& args,
                             const Assignment<QUERIES>& work, int begin) {
#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i) to_scores(args, own[i].scores);
  const Sight first = work.sight(args, 0, begin);
  const Sight last = work.sight(args, work.num_queries - 1, begin);
  if (first.end < POSITIONS || (IS_WINDOWED && last.window_begin > 0)) {
#pragma unroll
    for (int i = 0; i < OWN_QUERIES; ++i)
      own[i].mask(work.sight(args, own_query(i), begin + own_column()));
  }
#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i) own[i].weigh();
}

extern "C" __global__ void __launch_bounds__(TILED_THREADS)
    attend_mma(const AttentionArguments args) {
  Shared& shared = dynamic_shared<Shared>();
  const Assignment<QUERIES> work(args, blockIdx.x / VALUE_SLICES);
  const int first_dim = blockIdx.x % VALUE_SLICES * DIMS;
  if (work.num_queries <= 0) return;

  // Spare rows of a tile repeat the last real one, so nothing is loaded from an unused slot.
  const int end = work.end(), thread = threadIdx.x;
  const auto find_places = [&](Place* places, int begin) {
    if (thread < POSITIONS) places[thread] = work.place(args, min(begin + thread, end - 1));
  };
  const auto start_keys = [&](const Place* places) {
    shared.keys.start_filling([&](int row) { return args.pool + places[row].key; });
  };
  const auto start_values = [&](const Place* places) {
    shared.values.start_filling([&](int row) { return args.pool + places[row].value + first_dim; });
  };

  const int first = work.first_tile<POSITIONS>(args);
  if (first < end) {
    shared.queries.start_filling([&](int row) {
      const int query = min(row, work.num_queries - 1);
      return args.queries + find_query(args, work.token(query), work.head(query));
    });
    find_places(shared.places[0], first);
    __syncthreads();  // The places are written.
    start_keys(shared.places[0]);
  }

  // A warp with no query only helps to copy.
  const bool busy = warps_first_query() < work.num_queries;
  Queries own;
  const auto next = [&](int begin) { return work.tile_from<POSITIONS>(args, begin + POSITIONS); };
  for (int begin = first, odd = 0; begin < end; begin = next(begin), odd ^= 1) {
    finish_copies();
    __syncthreads();  // K has arrived, and nobody still reads V.
    start_values(shared.places[odd]);
    find_places(shared.places[odd ^ 1], next(begin));
    clear_scores(own);  // In every warp, or the old ones would keep their registers.
    if (busy) add_dots(own, shared);

    finish_copies();
    __syncthreads();  // V has arrived, the next places are written, and nobody still reads K.
    if (begin + POSITIONS < end) start_keys(shared.places[odd ^ 1]);
    if (busy) {
      weigh(own, args, work, begin);
      add_values(own, shared);
    }
  }

#pragma unroll
  for (int i = 0; i < OWN_QUERIES; ++i) {
    own[i].softmax.total = lanes_sum<1, 4>(own[i].softmax.total);
    if (own_query(i) < work.num_queries)
      own[i].store(work.result(args, own_query(i), own[i].softmax), first_dim);
  }
}

}  // namespace mma
