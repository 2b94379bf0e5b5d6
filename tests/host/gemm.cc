// Checks that the grouped GEMM's scheduler hands out every tile of every group exactly once.
#include <sys/mman.h>

#include <map>
#include <random>
#include <tuple>
#include <vector>

#include "expect.h"
#include "gemm/tile_scheduler.h"

using namespace jaxkern;
using namespace jaxkern::gemm;

namespace {

// A tile's place in the output: its matrix, first row and first column.
using Place = std::tuple<int, int, int>;

struct Plan {
  std::vector<Group> table;
  std::map<Place, WorkTile> tiles;
};

// What plan_tiles leaves on the device, and the tiles that this stands for, by plain loops.
Plan plan_by_loops(const Problem& problem, TileShape shape) {
  const Groups& groups = problem.groups;
  const bool splits_k = problem.layout == Layout::kTN;
  const int columns =
      problem.b.is_pair() && problem.layout == Layout::kNN ? shape.columns / 2 : shape.columns;
  Plan plan;
  for (int entry = 0; entry < groups.entries; ++entry) {
    std::vector<int> sizes = {groups.rows};
    if (groups.sizes) {
      sizes.assign(groups.sizes + entry * groups.count, groups.sizes + (entry + 1) * groups.count);
    }
    int rest = groups.rows;
    bool fits = true;
    for (int size : sizes) rest -= size, fits &= size >= 0 && rest >= 0;
    if (!fits) sizes.assign(groups.count, 0), rest = groups.rows;
    sizes.push_back(groups.clears_rest ? rest : 0);

    for (int index = 0, row = entry * groups.rows; index <= groups.count; row += sizes[index++]) {
      const bool is_rest = index == groups.count;
      const int size = sizes[index];
      const int matrix = is_rest ? 0 : groups.share_weights ? index : entry * groups.count + index;
      const Content content = !fits                  ? Content::kNans
                              : is_rest || size == 0 ? Content::kZeros
                                                     : Content::kProduct;
      plan.table.push_back({int(plan.tiles.size()), row, size, matrix, content});
      if (splits_k && is_rest) continue;

      const int begin = splits_k ? 0 : row, end = splits_k ? problem.m : row + size;
      const int depth = content != Content::kProduct ? 0 : splits_k ? size : problem.k;
      int steps = 0;
      for (int k = 0; k < depth; k += shape.depth) steps += problem.a.is_pair() ? 2 : 1;
      for (int m = begin; m < end; m += shape.rows) {
        for (int n = 0; n < problem.n; n += columns) {
          plan.tiles[{matrix, m, n}] = {m,
                                        end - m,
                                        n,
                                        splits_k ? row : 0,
                                        depth,
                                        int(plan.table.size()) - 1,
                                        matrix,
                                        content,
                                        std::max(steps, 1)};
        }
      }
    }
  }
  plan.table.push_back({.first_tile = int(plan.tiles.size())});
  plan.table.push_back({});  // The counter.
  return plan;
}

// Returns how many tiles most_tiles() has to spare.
int64_t check_tiles(const Problem& problem, TileShape shape, int round) {
  auto [table, left] = plan_by_loops(problem, shape);
  const TileScheduler scheduler(problem, shape, table.data());
  EXPECT(TileScheduler::bytes(scheduler.table_size) == table.size() * sizeof(Group), round);
  EXPECT(scheduler.counter == &table.back().first_tile, round);

  const int count = left.size();
  for (int index = 0; index < count; ++index) {
    const WorkTile tile = scheduler.locate(index);
    const auto found = left.extract({tile.matrix, tile.first_m, tile.first_n});
    EXPECT(!found.empty(), round, index, tile.matrix, tile.first_m, tile.first_n);
    const WorkTile& expected = found.mapped();
    EXPECT(tile.rows == expected.rows && tile.content == expected.content, round, index, tile.rows);
    EXPECT(tile.first_k == expected.first_k && tile.depth == expected.depth, round, index);
    EXPECT(tile.group == expected.group, round, index, tile.group);
    EXPECT(tile.steps == expected.steps, round, index, tile.steps, expected.steps);
  }

  // Blocks go on claiming tiles past the last, and a grid may be as large as the bound.
  const int64_t most = scheduler.most_tiles(problem.groups);
  EXPECT(count <= most, round, count, most);
  for (int index : {count, count + 1, int(most), INT32_MAX}) {
    EXPECT(scheduler.locate(index).steps == 0, round, index, count);
  }
  return most - count;
}

// A row in each group, and one more in the rest than its whole tiles hold, meets the bound.
void check_worst_case(int count, int whole_tiles) {
  const std::vector<int> sizes(count, 1);
  const Groups groups = {.count = count,
                         .rows = count + 128 * whole_tiles + 1,
                         .sizes = sizes.data(),
                         .clears_rest = true};
  const Problem problem = {.layout = Layout::kNN, .groups = groups, .n = 300, .k = 8};
  EXPECT(check_tiles(problem, {128, 128, 64}, -1) == 0, count, whole_tiles);
}

// The sum of two indices into this table would overflow. Only its last entry has any tiles.
void check_longest_table() {
  const Groups groups = {.entries = (1 << 30) - 1, .count = 1, .rows = 1};
  const Problem problem = {.layout = Layout::kNN, .groups = groups, .n = 8, .k = 8};
  // Pages that are only read take no memory.
  const size_t bytes = TileScheduler::bytes(2 * int64_t{groups.entries});
  void* zeros = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(zeros != MAP_FAILED, bytes);
  constexpr size_t kWritten = 1 << 20;
  char* const last_pages = static_cast<char*>(zeros) + (bytes / kWritten - 1) * kWritten;
  EXPECT(mprotect(last_pages, kWritten + bytes % kWritten, PROT_READ | PROT_WRITE) == 0, bytes);
  const TileScheduler scheduler(problem, {128, 128, 64}, zeros);
  const int last = scheduler.table_size - 2;
  scheduler.table[last].rows = 1;
  scheduler.table[last + 1].first_tile = scheduler.table[last + 2].first_tile = 1;
  EXPECT(scheduler.locate(0).group == last && scheduler.locate(1).steps == 0, last);
  munmap(zeros, bytes);
}

}  // namespace

int main() {
  check_longest_table();
  for (int count : {1, 7, 127}) {
    for (int whole_tiles : {0, 1, 16, 17}) check_worst_case(count, whole_tiles);
  }

  std::mt19937 random(0);
  const auto below = [&](int end) { return int(random() % end); };
  // Up to four bands, and often at a tile's or a band's edge.
  const auto extent = [&] {
    return below(2) ? 1 + below(1 << below(14)) : (128 << below(6)) + below(3) - 1;
  };
  for (int round = 0; round < 900; ++round) {
    Problem problem = {.layout = Layout(round % 3), .n = 1 + below(700)};
    const bool splits_k = problem.layout == Layout::kTN, is_dense = below(6) == 0;
    (splits_k ? problem.m : problem.k) = extent();
    if (below(2)) (problem.layout == Layout::kNT ? problem.a : problem.b).parts[1] = &problem;
    if (problem.a.is_pair()) problem.b = problem.a;

    Groups& groups = problem.groups;
    groups = {.entries = 1 + below(3), .count = is_dense ? 1 : 1 + below(9), .rows = 0};
    groups.share_weights = !splits_k && below(2), groups.clears_rest = below(2);
    std::vector<int> sizes;
    for (int entry = 0; entry < groups.entries; ++entry) {
      int total = 0;
      for (int i = 0; i < groups.count; ++i) total += sizes.emplace_back(below(3) ? extent() : 0);
      groups.rows = std::max(groups.rows, total);
    }
    if (below(2)) groups.rows += extent();
    if (below(8) == 0) sizes[below(sizes.size())] = below(2) ? -1 : groups.rows + 1;
    if (!is_dense) groups.sizes = sizes.data();
    check_tiles(problem, {128 << below(2), 128 << below(2), 32 << below(2)}, round);
  }
}
