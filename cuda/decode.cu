// Attention for one query token, where the cost is that of reading K and V.
//
// A *team* of neighbouring lanes reads a position's K and V straight into registers, a Pack per
// lane, and uses them for up to DECODE_HEADS query heads. A shuffle reduction completes each dot
// product. Each team runs its own softmax over its share of the positions, so the loop has no
// barrier. At the end the teams of a warp merge by shuffles, and the warps through shared memory.
//
// The host defines DECODE_THREADS and DECODE_HEADS, and launches a thread block per task, KV head
// and slice of its query heads. Slices are neighbours in the grid, so that they meet in L2.

#include "attention.cuh"

namespace decode {

constexpr int HEADS = DECODE_HEADS;
constexpr int SLICES = ceil_div(GROUP, HEADS);
constexpr int WARPS = DECODE_THREADS / WARP;
constexpr int IN_FLIGHT = 4;  // Positions that a team loads before it uses any.

__device__ constexpr int team_lanes() {
  int lanes = 1;
  while (lanes < WARP && (lanes * KeyPack::WIDTH < KEY_DIM || lanes * ValuePack::WIDTH < VALUE_DIM))
    lanes *= 2;
  return lanes;
}

constexpr int TEAM = team_lanes();
constexpr int TEAMS = WARP / TEAM;      // in a warp
constexpr int RUN = TEAMS * IN_FLIGHT;  // positions that a warp takes at once

// A lane's share of a row: of every TEAM packs, one.
template <typename Pack, int DIM>
struct Share {
  static constexpr int PACKS = ceil_div(DIM, TEAM * Pack::WIDTH);
  static constexpr int SIZE = PACKS * Pack::WIDTH;

  Pack packs[PACKS];

  // Where in the row the share's element `i` lies.
  __device__ static int dim(int i) {
    return (i / Pack::WIDTH * TEAM + threadIdx.x % TEAM) * Pack::WIDTH + i % Pack::WIDTH;
  }

  __device__ void load(const Element* row) {
#pragma unroll
    for (int p = 0; p < PACKS; ++p) packs[p] = Pack::load(row, dim(p * Pack::WIDTH));
  }

  __device__ float operator[](int i) const { return packs[i / Pack::WIDTH][i % Pack::WIDTH]; }
};

using KeyShare = Share<KeyPack, KEY_DIM>;
using ValueShare = Share<ValuePack, VALUE_DIM>;

// A lane's share of the work for one query head.
struct Head {
  float query[KeyShare::SIZE];
  float sums[ValueShare::SIZE] = {};
  Softmax softmax;

  __device__ void load_query(const Element* row) {
    KeyShare share;
    share.load(row);
#pragma unroll
    for (int i = 0; i < KeyShare::SIZE; ++i) query[i] = share[i];
  }

  __device__ float dot(const KeyShare& key) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < KeyShare::SIZE; ++i) sum += query[i] * key[i];
    return lanes_sum<1, TEAM>(sum);
  }

  __device__ void add(const float (&scores)[IN_FLIGHT], const ValueShare (&values)[IN_FLIGHT]) {
    float peak = scores[0];
#pragma unroll
    for (int n = 1; n < IN_FLIGHT; ++n) peak = fmaxf(peak, scores[n]);
    const float shrink = softmax.lift(peak);
#pragma unroll
    for (int i = 0; i < ValueShare::SIZE; ++i) sums[i] *= shrink;
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      const float weight = softmax.add(scores[n]);
#pragma unroll
      for (int i = 0; i < ValueShare::SIZE; ++i) sums[i] += weight * values[n][i];
    }
  }

  // Merges the warp's teams into one part.
  __device__ void merge_teams(float (&part)[PART_FLOATS]) {
    const int lane = threadIdx.x % WARP;
    const float shrink = softmax.lift(lanes_max<TEAM, WARP>(softmax.peak));
    const float total = lanes_sum<TEAM, WARP>(softmax.total);
    if (lane == 0) {
      part[PEAK] = softmax.peak;
      part[TOTAL] = total;
    }
#pragma unroll
    for (int i = 0; i < ValueShare::SIZE; ++i) {
      const float sum = lanes_sum<TEAM, WARP>(sums[i] * shrink);
      if (lane < TEAM && ValueShare::dim(i) < VALUE_DIM) part[ValueShare::dim(i)] = sum;
    }
  }
};

extern "C" __global__ void __launch_bounds__(DECODE_THREADS)
    attend_decode(const AttentionArguments args) {
  __shared__ float warp_parts[HEADS][WARPS][PART_FLOATS];

  const Task task = args.decode_tasks[blockIdx.x / SLICES / args.num_kv_heads];
  const int kv_head = blockIdx.x / SLICES % args.num_kv_heads, slice = blockIdx.x % SLICES;
  const int first_head = kv_head * GROUP + slice * HEADS;
  const int num_heads = min(HEADS, GROUP - slice * HEADS);
  const int warp = threadIdx.x / WARP, team = threadIdx.x % WARP / TEAM;
  const int beam_start = args.beam_starts ? args.beam_starts[task.row] : task.end;

  // Spare heads and positions repeat the last real one, so that no lane leaves the shuffles.
  Head heads[HEADS];
#pragma unroll
  for (int h = 0; h < HEADS; ++h) {
    const int head = first_head + min(h, num_heads - 1);
    heads[h].load_query(args.queries + find_query(args, task.first_token, head));
  }

  for (int run = task.begin + warp * RUN; run < task.end; run += WARPS * RUN) {
    Place places[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      const int position = min(run + n * TEAMS + team, task.end - 1);
      int row = task.row;
      if (position >= beam_start)
        row = args.beam_table[row * args.beam_table_stride + (position - beam_start)];
      places[n] = find_place(args, row, position, kv_head);
    }

    KeyShare keys[IN_FLIGHT];
    ValueShare values[IN_FLIGHT];
#pragma unroll
    for (int n = 0; n < IN_FLIGHT; ++n) {
      keys[n].load(args.pool + places[n].key);
      values[n].load(args.pool + places[n].value);
    }

#pragma unroll
    for (int h = 0; h < HEADS; ++h) {
      float scores[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n) scores[n] = heads[h].dot(keys[n]);
      to_scores(args, scores);
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; ++n)
        if (run + n * TEAMS + team >= task.end) scores[n] = masked();
      heads[h].add(scores, values);
    }
  }

#pragma unroll
  for (int h = 0; h < HEADS; ++h) heads[h].merge_teams(warp_parts[h][warp]);
  __syncthreads();  // Every warp has written its parts.

  for (int i = threadIdx.x; i < num_heads * VALUE_DIM; i += DECODE_THREADS) {
    const int h = i / VALUE_DIM, dim = i % VALUE_DIM;
    Merged merged;
#pragma unroll
    for (int w = 0; w < WARPS; ++w) merged.add(warp_parts[h][w], dim);
    store_result(args, task, task.first_token, first_head + h, dim, merged.sum, merged.softmax);
  }
}

}  // namespace decode
