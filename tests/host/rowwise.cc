// Plans for GPUs that the other tests never meet, and broadcast offsets against brute force.
#include <utility>
#include <vector>

#include "common/rows/plan.h"
#include "expect.h"
#include "rowwise/norm_choice.h"
#include "rowwise/wide_plan.h"

using namespace jaxkern;
using namespace rowwise;

Device make_device(int multiprocessors, int shared_kib, int largest_cluster) {
  return {multiprocessors, shared_kib << 10, largest_cluster > 1, [=](LaunchShape shape) {
            if (int(shape.cluster_blocks) > largest_cluster) return 0;
            const int each =
                std::min((shared_kib << 10) / shape.shared_bytes, 1024 / shape.threads);
            return int(multiprocessors * each / shape.cluster_blocks * shape.cluster_blocks);
          }};
}

void check_plan(Shape shape, const Demands& demands, const Device& device) {
  const Plan plan = make_plan(shape, demands, device);
  const auto [groups, rows, width] = shape;
  const int length = demands.vector_length, threads = plan.threads();
  EXPECT(threads % 32 == 0 && threads <= demands.max_threads, rows, width, threads);
  EXPECT(plan.lanes <= 32 || plan.teams == 1, rows, width, plan.lanes);
  EXPECT(int(plan.shared_bytes) <= device.max_shared_bytes, rows, width, plan.shared_bytes);
  EXPECT(!plan.is_clustered || (plan.lanes > 32 && plan.pieces <= kMaxClusterBlocks), rows, width);
  EXPECT(plan.pieces == 1 || plan.is_clustered || plan.pieces <= max_split_pieces(width), width);

  const int64_t columns = int64_t{plan.pieces} * plan.lanes * plan.vectors * length;
  for (int64_t row = 0; row < length; ++row) {
    EXPECT(row * width % length + width <= columns, row, width, columns);
  }

  const int64_t stride = int64_t{plan.blocks_per_group} * plan.teams;
  if (demands.keeps_columns) {
    EXPECT(stride >= plan.batches || stride % plan.period == 0, rows, width, stride);
    EXPECT(plan.blocks_per_group <= max_summing_blocks_per_group(shape), groups, rows, width);
  } else {
    EXPECT(stride >= plan.batches, rows, width, stride);
  }

  if (rows > 100) return;
  std::vector<int> visits(rows);
  for (int64_t batch = 0; batch < round_up(plan.batches, plan.teams); ++batch) {
    for (int i = 0; i < demands.batch_rows; ++i) {
      const int64_t row = first_row_of(batch, demands.batch_rows, plan.period) + i * plan.period;
      if (row < rows) ++visits[row];
    }
  }
  EXPECT(visits == std::vector<int>(rows, 1), rows, width);
}

void check_resident_plan(Shape shape, int strips, bool sums_columns, const Device& device) {
  const auto [groups, rows, width] = shape;
  const int columns = choose_resident_columns(shape, strips, device.max_shared_bytes);
  EXPECT(are_vectors(columns) == shape.is_aligned() && columns <= kMostColumns, width, columns);
  const auto plan = make_resident_plan(shape, {columns, strips, sums_columns}, device);
  EXPECT(plan || columns < kFewestColumns + 8, rows, width, columns);
  EXPECT(plan || width > 2048 || device.max_shared_bytes < 200 << 10, rows, width);
  if (!plan) return;
  const int threads = plan->launch_shape.threads, blocks = plan->blocks_per_group.value();
  EXPECT(threads % 32 == 0 && threads <= max_resident_threads(columns), rows, width, threads);
  EXPECT(int(plan->launch_shape.shared_bytes) <= device.max_shared_bytes, rows, width);
  EXPECT(plan->strip * plan->warps.value() * plan->pieces.value() >= width, width, plan->strip);
  EXPECT(std::min(plan->strip, width) <= std::min(plan->lanes, 32) * columns, width, plan->strip);
  EXPECT(plan->pieces.value() == 1 || (plan->lanes > 32 && plan->teams == 1), width);
  EXPECT((blocks - 1) * plan->teams < rows, groups, rows, width);
  EXPECT(!sums_columns || blocks <= max_summing_blocks_per_group(shape), rows, width);
}

// The tests of the kernels count on these.
void check_resident_columns() {
  const int pairs[][2] = {{512, 16}, {768, 24}, {4096, 32}, {5120, 40}, {8192, 16},
                          {639, 20}, {777, 28}, {1025, 36}, {648, 24},  {2049, 36}};
  for (const auto [width, columns] : pairs) {
    EXPECT(choose_resident_columns({1, 1 << 16, width}) == columns, width, columns);
  }
}

void check_norm_choice() {
  const NormForward layer_norm = {{.centers = true}}, rms_norm = {{.centers = false}};
  const auto large = [](int width) { return Shape{1, (1 << 24) / width + 3, width}; };
  for (int width : {648, 768, 4096, 5120, 777, 1025, 2049}) {
    EXPECT(prefers_resident(layer_norm, large(width)) && prefers_resident(rms_norm, large(width)),
           width);
    EXPECT(!prefers_wide(layer_norm, large(width)) && !prefers_wide(NormBackward{}, large(width)),
           width);
  }
  for (int width : {1544, 1792, 3584, 5128, 7168, 8192}) {
    EXPECT(prefers_wide(layer_norm, large(width)) == (width > 5120), width);
    EXPECT(prefers_wide(NormBackward{}, large(width)) == (width < 8192), width);
  }
}

void check_wide_plan(Shape shape, const WideDemands& demands, const Device& device) {
  const auto [groups, rows, width] = shape;
  const int max_clusters = max_summing_blocks_per_group(shape);
  const auto plan = make_wide_plan(shape, demands, max_clusters, device);
  const int widest = kMaxClusterBlocks * demands.max_workers * demands.strip;
  EXPECT(plan || width > widest || device.multiprocessors < 132, rows, width);
  if (!plan) return;
  const int pieces = plan->pieces.value(), columns = plan->piece_columns;
  EXPECT(plan->workers <= demands.max_workers, width, plan->workers);
  EXPECT(int(plan->launch_shape.shared_bytes) <= device.max_shared_bytes, width);
  EXPECT(columns <= plan->workers * demands.strip && columns + 8 <= plan->slot_length, width);
  // Every piece has a whole vector, wherever it starts.
  EXPECT((pieces - 1) * columns + 16 <= width && width <= pieces * columns, width, columns);
  EXPECT(plan->clusters >= 1 && plan->clusters <= std::min<int>(rows, max_clusters), rows, width);
}

void check_broadcast(unsigned kept_axes) {
  const std::vector<int64_t> full = {2, 3, 1, 4, 5};
  std::vector<int64_t> own = full;
  for (int axis = 0; axis < 5; ++axis) own[axis] = kept_axes >> axis & 1 ? full[axis] : 1;
  const Broadcast operand({}, own, full, 7, true);
  for (int row = 0; row < 120; ++row) {
    int64_t expected = 0;
    for (int axis = 0, below = 120; axis < 5; ++axis) {
      below /= full[axis];
      expected = expected * own[axis] + row / below % full[axis] % own[axis];
    }
    EXPECT(operand.offset(row) == 7 * expected, kept_axes, row);
  }
}

int main() {
  check_resident_columns();
  check_norm_choice();
  // An H100, a slice of one, an A100 and a consumer card.
  const Device devices[] = {make_device(132, 227, 16), make_device(14, 227, 8),
                            make_device(108, 163, 1), make_device(28, 99, 1)};
  // Softmax in 16 bits, the loss, and the norms' backward pass at its smallest and largest.
  const Demands all_demands[] = {{8, 1, 448, 128, 16, 8, true, false},
                                 {4, 1, 448, 256, 16, 20, false, false},
                                 {8, 2, 320, 128, 64, 16, true, true},
                                 {4, 2, 320, 128, 320, 32, true, true}};
  for (const Device& device : devices) {
    for (const Demands& demands : all_demands) {
      for (int64_t rows : {1, 3, 17, 100, 5000}) {
        for (int width = 1; width < 1 << 23; width += 1 + width / 19) {
          for (int64_t groups : {1, 50}) check_plan({groups, rows, width}, demands, device);
        }
        for (int width = 2; width <= 1 << 24; width *= 2) {
          for (int by : {-1, 0, 1}) check_plan({1, rows, width + by}, demands, device);
        }
      }
    }
    // Each pass without and with a residual.
    const std::pair<int, bool> passes[] = {{4, false}, {8, false}, {6, true}, {9, true}};
    for (const auto& [strips, sums_columns] : passes) {
      for (int64_t rows : {1, 17, 5000}) {
        for (int width = 1; width < 1 << 18; width += 1 + width / 99) {
          for (int64_t groups : {1, 50})
            check_resident_plan({groups, rows, width}, strips, sums_columns, device);
        }
      }
    }
    for (WideDemands demands :
         {WideDemands{1024, 16, 2, 1, 4, 2432}, WideDemands{1024, 16, 2, 1, 6, 3072},
          WideDemands{2048, 8, 4, 4, 6, 896}}) {
      for (int64_t rows : {17, 5000}) {
        for (int width = 1537; width < 1 << 19; width += 1 + width / 999) {
          check_wide_plan({1, rows, width}, demands, device);
        }
      }
    }
  }
  for (unsigned kept_axes = 0; kept_axes < 32; ++kept_axes) check_broadcast(kept_axes);
}
