#include "common/rows/plan.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

#include "common/column_sums.h"
#include "common/require.h"

namespace jaxkern::rowwise {
namespace {

constexpr int kLongestVector = 8;
constexpr int kFewestColumnsInSplit = 512;
constexpr int kFewestThreads = 64;
// Blocks this small share a multiprocessor with several others, which load while they compute.
constexpr int kBlockBytes = 40 << 10;
// A row may be somewhat larger before a cluster pays.
constexpr int kUnclusteredBytes = 48 << 10;
// No block gets less when few rows are spread to give more multiprocessors a share.
constexpr int kFewestBytes = 8 << 10;

int power_of_two_above(int64_t count) { return std::bit_ceil<uint64_t>(count); }

int period_of(int width, int vector_length) {
  return vector_length / std::gcd(width, vector_length);
}

class Planner {
 public:
  Planner(Shape shape, const Demands& demands, const Device& device)
      : shape_(shape),
        demands_(demands),
        device_(device),
        period_(period_of(shape.width, demands.vector_length)) {
    // Vectors are aligned in memory, not in the row, so an odd row may reach into one more.
    const int latest_start = demands.vector_length - demands.vector_length / period_;
    vectors_ = ceil_div(latest_start + shape.width, demands.vector_length);
    const int64_t run = int64_t{demands.batch_rows} * period_;
    batches_ = shape.rows_per_group / run * period_ +
               std::min<int64_t>(shape.rows_per_group % run, period_);
  }

  Plan best() const {
    const int64_t bytes = int64_t{vectors_} * demands_.vector_bytes;
    // A power of two divides the usual widths evenly.
    const auto pieces_of = [=](int piece_bytes) -> int64_t {
      return bytes <= kUnclusteredBytes ? 1 : power_of_two_above(ceil_div(bytes, piece_bytes));
    };

    if (prefers_one_launch(bytes)) {
      const int64_t to_fill =
          std::min(device_.multiprocessors / (shape_.groups * batches_), bytes / kFewestBytes);
      const int64_t most = device_.has_clusters ? kMaxClusterBlocks : 1;
      const Plan plan =
          with_pieces(std::min(std::max(pieces_of(kBlockBytes), to_fill), most), true);
      if (plan.blocks_per_group > 0) return plan;
    }
    const int64_t pieces = pieces_of(demands_.keeps_columns ? kBlockBytes / 2 : kBlockBytes);
    const int64_t most = std::max(max_split_pieces(shape_.width), 1);
    const Plan plan = with_pieces(std::min(pieces, most), false);
    if (plan.blocks_per_group == 0) throw std::runtime_error("too little shared memory for a row");
    return plan;
  }

 private:
  // Pieces that meet only in global memory are read twice, if their elements have results. That
  // still beats a few huge clusters that keep their columns: odd rows need them in eights.
  bool prefers_one_launch(int64_t bytes) const {
    if (demands_.statistic_bytes == 0 || !demands_.writes_elements) return false;
    const int largest_block = period_ > 1 ? kBlockBytes : 2 * kBlockBytes;
    return !demands_.keeps_columns || bytes <= kMaxClusterBlocks * largest_block;
  }

  // Has no blocks if the device cannot run it.
  Plan with_pieces(int pieces, bool is_clustered) const {
    Plan plan = {};
    plan.shape = shape_, plan.period = period_, plan.batches = batches_;
    const int vectors = ceil_div(vectors_, pieces);
    plan.lanes = count_lanes(vectors, pieces > 1);
    plan.vectors = ceil_div(vectors, plan.lanes);
    // Rounding may have left the last pieces nothing.
    plan.pieces = ceil_div(vectors_, plan.lanes * plan.vectors);
    plan.is_clustered = is_clustered && plan.pieces > 1;
    plan.teams = std::clamp<int64_t>(power_of_two_above(std::min<int64_t>(batches_, 1024)),
                                     ceil_div(kWarpSize, plan.lanes),
                                     std::max(kFewestThreads / plan.lanes, 1));

    const int senders = plan.threads() / kWarpSize + (plan.is_clustered ? plan.pieces : 0);
    plan.exchange_bytes = round_up(16 + 2 * senders * demands_.statistic_bytes, 128);
    const int64_t bytes =
        plan.exchange_bytes + int64_t{plan.threads()} * plan.vectors * demands_.vector_bytes;
    if (bytes > device_.max_shared_bytes) return plan;
    plan.shared_bytes = bytes;
    plan.blocks_per_group = count_blocks(plan);
    return plan;
  }

  // Long shares make a thread's fixed costs small, and short ones keep accesses close in time.
  int count_lanes(int vectors, bool fills_block) const {
    const bool has_odd_pieces = fills_block && period_ > 1 && !demands_.keeps_columns;
    const int share =
        std::max(demands_.thread_bytes / demands_.vector_bytes, has_odd_pieces ? 8 : 2);
    if (fills_block || 2 * vectors > 3 * share * kWarpSize) {
      const int lanes = round_up(ceil_div(vectors, share) - kWarpSize / 4, kWarpSize);
      return std::clamp(lanes, fills_block ? kFewestThreads : kWarpSize, demands_.max_threads);
    }
    // Narrow rows take more lanes than that, so that an access covers whole sectors and lines.
    const auto lanes_for = [=](int each) {
      return power_of_two_above(ceil_div(3 * vectors, 4 * each));
    };
    const int for_access =
        std::clamp(lanes_for(4 / demands_.batch_rows), vectors <= 4 ? 2 : 4, kWarpSize / 2);
    return std::clamp(lanes_for(share), for_access, kWarpSize);
  }

  int count_blocks(const Plan& plan) const {
    const int64_t in_all_groups = shape_.groups * plan.pieces;
    // One batch for each team runs fastest: the hardware evens out the load.
    int64_t blocks = ceil_div(batches_, plan.teams);
    if (plan.is_clustered || demands_.keeps_columns) {
      const int resident = device_.resident_blocks(plan.launch_shape());
      if (resident == 0) return 0;
      if (demands_.keeps_columns) {
        // A team's batches must all start at the same place within a vector.
        const int step = ceil_div(period_, plan.teams);
        const int64_t wave =
            std::min<int64_t>(resident / in_all_groups, max_summing_blocks_per_group(shape_));
        blocks = std::min(blocks, std::max<int64_t>(wave / step, 1) * step);
      }
    }
    require(blocks <= INT_MAX / in_all_groups,
            "the array needs more than 2^31 thread blocks; split its rows");
    return blocks;
  }

  Shape shape_;
  const Demands& demands_;
  const Device& device_;
  int period_;
  int vectors_;  // That a row touches.
  int64_t batches_;
};

}  // namespace

Shape checked_shape(int64_t groups, int64_t rows_per_group, int64_t width) {
  require(groups >= 1 && rows_per_group >= 1, "there must be a row");
  require(groups < 1 << 29, "there must be fewer than 2^29 mapped weights");
  require(width >= 1 && width <= kMaxWidth, "a row must have 1 to 2^30 elements, not ", width);
  return {groups, rows_per_group, int(width)};
}

Plan make_plan(Shape shape, const Demands& demands, const Device& device) {
  return Planner(shape, demands, device).best();
}

int max_split_pieces(int width) {
  return width <= kFewestColumnsInSplit ? 0 : ceil_div(width, kFewestColumnsInSplit);
}

int max_summing_blocks_per_group(Shape shape) {
  constexpr int64_t kMostSums = 1 << 21;
  constexpr int64_t kMostBlocks = ColumnSums::kRowsPerPass;  // Enough to fill any GPU.
  const int64_t blocks = std::min(kMostSums / shape.width, kMostBlocks) / shape.groups;
  return std::min(std::max<int64_t>(blocks, period_of(shape.width, kLongestVector)),
                  shape.rows_per_group);
}

size_t workspace_bytes(Shape shape) {
  // XLA gives an empty buffer no address.
  return std::max<size_t>(shape.rows() * max_split_pieces(shape.width), 1) * kMaxStatisticBytes;
}

size_t norm_backward_workspace_bytes(Shape shape, int wide_bytes) {
  const size_t sums = shape.groups * max_summing_blocks_per_group(shape) * shape.width;
  return workspace_bytes(shape) + 3 * sums * wide_bytes;
}

}  // namespace jaxkern::rowwise
