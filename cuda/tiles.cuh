// What the kernels for many queries share.
//
// A *query* here is one token's one head, and a KV head's queries are numbered token by token. The
// host defines TILE, and gives a task at most so many tokens.
//
// With IS_DETERMINISTIC, a task has all that its tokens see, and does not renumber the positions.
// Tiles begin at multiples of their size, so a position always meets the same neighbours in the
// same lane. A tile of which a query sees nothing multiplies its sums by 1 and adds 0, so it does
// not matter which further tiles the task visits for other queries.

#pragma once

#include "attention.cuh"

// The positions of a tile that a query sees: those before `end`, as sink tokens or in its window.
struct Sight {
  int num_sinks;
  int window_begin;
  int end;

  __device__ bool has(int position) const {
    return position < end && (!IS_WINDOWED || position < num_sinks || position >= window_begin);
  }
};

// A thread block's share of a task: up to QUERIES queries of one KV head.
template <int QUERIES>
struct Assignment {
  static constexpr int SLICES = ceil_div(TILE * GROUP, QUERIES);  // of a task and KV head

  Task task;
  int kv_head;
  int first_query;
  int num_queries;  // Not positive for a slice past the task's queries.

  // The slices are neighbours in the grid, so that they meet in L2.
  __device__ Assignment(const AttentionArguments& args, unsigned index)
      : task(args.tiled_tasks[index / SLICES / args.num_kv_heads]),
        kv_head(index / SLICES % args.num_kv_heads),
        first_query(index % SLICES * QUERIES),
        num_queries(min(QUERIES, task.num_tokens * GROUP - first_query)) {}

  __device__ int token(int query) const { return task.first_token + (first_query + query) / GROUP; }
  __device__ int head(int query) const { return kv_head * GROUP + (first_query + query) % GROUP; }

  // The first position that lies after a query.
  __device__ int horizon(int query) const {
    return task.position + (first_query + query) / GROUP + 1;
  }

  // Where the positions end that any of the queries sees.
  __device__ int end() const { return min(task.end, horizon(num_queries - 1)); }

  // Where the window of the task's first token begins, if positions are not renumbered.
  __device__ int window_begin(const AttentionArguments& args) const {
    return args.sink_tokens + task.skipped;
  }

  // The first tile of SIZE positions that is worth a visit, from the one at `begin` on.
  template <int SIZE>
  __device__ int tile_from(const AttentionArguments& args, int begin) const {
    if (!IS_DETERMINISTIC || !IS_WINDOWED || begin < args.sink_tokens) return begin;
    return begin + max(0, window_begin(args) - begin) / SIZE * SIZE;
  }

  template <int SIZE>
  __device__ int first_tile(const AttentionArguments& args) const {
    return IS_DETERMINISTIC ? tile_from<SIZE>(args, 0) : task.begin;
  }

  // What a query sees of the tile that starts at `begin`.
  __device__ Sight sight(const AttentionArguments& args, int query, int begin) const {
    const int own_end = horizon(query) - begin;
    int own_begin = own_end - task.window;
    if (IS_DETERMINISTIC) own_begin = max(own_begin, window_begin(args) - begin);
    return {args.sink_tokens - begin, own_begin, min(own_end, end() - begin)};
  }

  __device__ Place place(const AttentionArguments& args, int position) const {
    if (!IS_DETERMINISTIC)
      return find_place(args, task.row, row_position(args, task, position), kv_head);
    // The slots before the window may hold NaN, which a weight of 0 would not hide.
    if (IS_WINDOWED && position >= args.sink_tokens) position = max(position, window_begin(args));
    // A draft's last positions are its ancestors and itself.
    const int depth = position - (end() - task.num_listed);
    if (depth >= 0) position = args.listed_places[task.begin + depth];
    return find_beam_place(args, task.row, find_beam_start(args, task), position, kv_head);
  }

  __device__ Result result(const AttentionArguments& args, int query, Softmax softmax) const {
    return Result(args, task, token(query), head(query), softmax);
  }
};
