// Attention's tile ranges, tile order and workspace, against brute force.
#include <climits>
#include <vector>

#include "attention/backward_workspace.h"
#include "attention/schedule.h"
#include "attention/visibility.h"
#include "expect.h"

using namespace jaxkern;
using namespace attention;

void check_visibility(int queries, int keys, bool is_causal, int offset, int block) {
  Problem problem = {};
  problem.sizes.queries = queries, problem.sizes.keys = keys;
  problem.is_causal = is_causal, problem.query_offset.constant = offset;
  const Visibility visibility = Visibility::of(problem, 0);

  for (int i = 0; i < queries; ++i) {
    for (int j = 0; j < round_up(keys, block); ++j) {
      const bool sees = j < keys && (!is_causal || j <= int64_t{i} + offset);
      const Range tile_queries = {i / block * block, i / block * block + block};
      const Range tile_keys = {j / block * block, j / block * block + block};
      const Range key_blocks = visibility.key_blocks(tile_queries, block);
      const Range query_blocks = visibility.query_blocks(tile_keys, block);
      EXPECT(visibility.keys_of(i).contains(j) == sees, queries, keys, offset, i, j);
      EXPECT(visibility.queries_of(j).contains(i) == sees, queries, keys, offset, i, j);
      EXPECT(sees || !visibility.shows_all(tile_queries, tile_keys), queries, keys, offset, i, j);
      EXPECT(!sees || key_blocks.contains(j / block), queries, keys, offset, i, j);
      EXPECT(!sees || query_blocks.contains(i / block), queries, keys, offset, i, j);
      // The kernels take a job without blocks for the end of their work.
      EXPECT(key_blocks.size() > 0 && query_blocks.size() > 0, queries, keys, offset, i, j);
      // A last block that no query of the tile sees would be wasted.
      const int last_query = std::min(tile_queries.end, queries) - 1;
      EXPECT(key_blocks.size() == 1 ||
                 visibility.keys_of(last_query).contains((key_blocks.end - 1) * block),
             queries, keys, offset, i);
    }
  }
}

void check_schedule(int sequences, int tiles, int section) {
  const Schedule schedule(sequences, tiles, section);
  std::vector<int> taken(sequences);
  for (int ticket = 0; ticket < schedule.size(); ++ticket) {
    const auto [sequence, rank] = schedule[ticket];
    EXPECT(rank == taken.at(sequence)++, sequences, tiles, section, ticket);
  }
  EXPECT(taken == std::vector<int>(sequences, tiles), sequences, tiles, section);
}

int main() {
  for (int queries : {1, 3, 4, 5, 13}) {
    for (int keys : {1, 4, 7, 8, 9, 17}) {
      for (int offset : {INT_MIN, -14, -13, -5, -1, 0, 1, 4, 16, 17, INT_MAX}) {
        check_visibility(queries, keys, true, offset, 4);
        check_visibility(queries, keys, false, offset, 4);
      }
    }
  }
  for (int sequences = 1; sequences < 12; ++sequences) {
    for (int section = 1; section < 14; ++section) check_schedule(sequences, 5, section);
  }

  // Short sequences are padded to one slab of float32 sums, and not to a whole step.
  const Sizes many_short = {4096, 4, 4, 32, 32, 64, 64};
  const size_t bytes_per_head = backward::Workspace(many_short, nullptr).bytes / (4096 * 32);
  EXPECT(bytes_per_head <= 16 * 64 * 4 + 128 * 8, bytes_per_head);
}
