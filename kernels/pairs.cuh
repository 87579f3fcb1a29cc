// The working memory of one batch. A pair is a query and one of its probed cells, numbered query * width + column.
//
// A scan has three steps. Each pair's query is coded (pairs.cu). The tile writes one bound for each pair and each
// block of its cell: the least of that block's rows. Then the few blocks whose bounds matter are opened (merge.cu
// for the best k, assign.cu for the nearest centroid). The tile needs no threshold, so it reads each cell once, and
// its bounds hold for any subset of a block's rows.
//
//   bounds:  | query 0: column 0's blocks | column 1's | ... | unused | query 1: ...
//            ^ firsts[0]                  ^ firsts[1]        ^ ends[0]  ^ stride
#ifndef IVFKIT_PAIRS_CUH
#define IVFKIT_PAIRS_CUH
#include "distance.cuh"
#if SIGNS
#include "signs.cuh"
#else
#include "screen.cuh"
#endif

struct Pairs {
  int* words;    // [pair][coded_words]
  Terms* terms;  // [pair]
  float* bounds;
  // These are null if every query scans the table's only cell, which then has `stride` blocks.
  long long* probes;  // [pair]: the cell, or -1
  int* firsts;        // [pair]
  int* ends;          // [query]
  int* counts;        // [cell]: its pairs; and last, the number of tiles
  int* members;       // [cell][queries]: those pairs
  int2* tiles;        // A cell, and the first of its members in the tile.
  int queries, width, coded_words, stride;
  float sigmas;

  __device__ __forceinline__ int* words_of(int pair) const { return words + (long long)pair * coded_words; }
  __device__ __forceinline__ int cell(int pair) const { return probes ? (int)probes[pair] : 0; }
  __device__ __forceinline__ int first_bound(int pair) const { return probes ? firsts[pair] : pair * stride; }
  __device__ __forceinline__ int bounds_of(int query) const { return probes ? ends[query] - query * stride : stride; }

  // The pair that bound `index` of a query belongs to.
  __device__ __forceinline__ int pair_at(int query, int index) const {
    int low = query * width, high = low + width - 1;
    while (low < high) {
      const int middle = high - (high - low) / 2;
      if (firsts[middle] <= query * stride + index)
        low = middle;
      else
        high = middle - 1;
    }
    return low;
  }
};
static_assert(sizeof(Pairs) == 96, "Pairs must match _DESCRIPTOR in pairs.py");

// What one block of threads bounds: up to TILE_QUERIES pairs on one cell, against up to `span` of that cell's blocks.
struct Share {
  int members = 0, first_member = 0;
  const int* listed = nullptr;
  int start = 0, skipped = 0, blocks = 0;  // Its first block, by number in the table and in the cell; and how many.

  __device__ __forceinline__ Share(const Table& table, const Pairs& pairs, int splits, int span) {
    const int tile = blockIdx.x / splits;
    int all_members = pairs.queries, all_blocks = pairs.stride;
    first_member = tile * TILE_QUERIES;
    if (pairs.probes) {
      if (tile >= pairs.counts[table.cells]) return;  // The host knows only how many tiles there can be.
      const int cell = pairs.tiles[tile].x;
      first_member = pairs.tiles[tile].y, listed = pairs.members + (long long)cell * pairs.queries;
      all_members = pairs.counts[cell], start = table.starts[cell],
      all_blocks = pieces_in(table.sizes[cell], BLOCK_ROWS);
    }
    members = min(TILE_QUERIES, all_members - first_member);
    skipped = blockIdx.x % splits * span, start += skipped, blocks = min(span, all_blocks - skipped);
  }

  __device__ __forceinline__ bool is_empty() const { return blocks <= 0; }

  // Members past the end repeat the last, so that no load needs a test.
  __device__ __forceinline__ int pair(int member) const {
    const int rank = first_member + min(member, members - 1);
    return listed ? listed[rank] : rank;
  }
};

#endif
