// The tile for floats and for signs, without tensor cores: one team for each pair and block.
#include "pairs.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
bound_blocks(Table table, Pairs pairs, int splits, int span) {
  const Share share(table, pairs, splits, span);
  if (share.is_empty()) return;
  const int sharers = max(TEAMS / share.members, 1);  // With few queries, teams divide the blocks too.
  for (int job = team_number(); job < share.members * sharers; job += TEAMS) {
    const int pair = share.pair(job / sharers);
    const Terms terms = pairs.terms[pair];
    float* bounds = pairs.bounds + pairs.first_bound(pair) + share.skipped;
    for (int block = job % sharers; block < share.blocks; block += sharers) {
      const float2 two = bound_rows(table, share.start + block, pairs.words_of(pair), terms);
      const float least = min_over<TEAM>(fminf(two.x, two.y));
      if (team_lane() == 0) bounds[block] = least;
    }
  }
}
