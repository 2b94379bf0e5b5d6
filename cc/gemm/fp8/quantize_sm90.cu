// A thread block takes one block of the matrix, and writes it both ways from one read. A thread has
// a square of 8 x 8, so it transposes for free, and a warp's stores still fill whole sectors.
#include "common/activation.cuh"
#include "common/divisor.h"
#include "common/require.h"
#include "common/runtime.h"
#include "gemm/fp8/rounding.cuh"
#include "sm80/async_copy.cuh"

namespace jaxkern::gemm::fp8 {
namespace {

using Kind = Quantize::Kind;

constexpr int kSide = kRunLength, kSquares = kBlockSize / kSide, kThreads = kSquares * kSquares;
constexpr int kLanesAcross = kSquares / kDotsPerBlock;

struct Params : Quantize {
  TileScheduler scheduler;
  Divisor blocks_across, blocks_down;
};

// Index 0 is for rows, and 1 for columns.
template <class T>
struct Shared {
  Run<T> magnitudes[2][kSquares][kSquares + 1];  // The largest in each square. Padded.
  Scale scales[2][kBlockSize];
  uint32_t of_warps[kThreads / kWarpSize];
  // One for each input, and later for each target. A copy of a whole line should fill one.
  alignas(kPanelRowBytes) Run<T> squares[1][kSide][kThreads];
};

// For factor * G::value(gate, up): replaces gates and ups by their gradients, and the result's
// gradient by the result. Gives the factor's gradient.
template <class G, int kCount>
JK_DEVICE float pull_back(float (&gates)[kCount], float (&ups)[kCount], float (&grads)[kCount],
                          float factor) {
  float dot = 0;
  repeat<kCount>([&](int i) {
    const float value = G::value(gates[i], ups[i]);
    const GateGradients own = G::gradients(gates[i], ups[i], grads[i] * factor);
    dot = fmaf(grads[i], value, dot);
    gates[i] = own.gate, ups[i] = own.up, grads[i] = value * factor;
  });
  return dot;
}

template <class T>
class Square {
 public:
  JK_DEVICE Square(const Params& job, Shared<T>& shared, const WorkTile& tile)
      : job_(job),
        shared_(shared),
        tile_(tile),
        across_(threadIdx.x / kWarpSize % kDotsPerBlock * kLanesAcross +
                threadIdx.x % kLanesAcross),
        down_(threadIdx.x / (kDotsPerBlock * kWarpSize) * (kWarpSize / kLanesAcross) +
              lane_index() / kLanesAcross),
        column_(tile.first_n + across_ * kSide) {}

  // Zeros stand for what does not exist. Each row is a group of copies, so that work on the first
  // can start while the others are on their way.
  template <bool kActivates>
  JK_DEVICE void start_loads() {
    int rows[kSide];
    repeat<kSide>([&](int i) { rows[i] = indexed_row(i); });
    repeat<kSide>([&](int i) {
      const auto copy = [&](int slot, const Matrices& source, int part, int row) {
        repeat<kPieces>([&](int piece) {
          sm80::copy_or_clear_async(
              shared_address(&run(slot, i)) + piece * kPieceBytes,
              source.at<T>(part, row, column_ + piece * kPieceBytes / sizeof(T)), exists(i));
        });
      };
      copy(0, job_.x, 0, rows[i]);
      if (!kActivates) return;
      if (job_.x.is_pair()) copy(1, job_.x, 1, rows[i]);
      if (job_.kind == Kind::kActivationGrad) copy(2, job_.out_grad, 0, row(i));
      sm80::commit_copies();
    });
    if (kActivates && job_.factors) factor_ = __ldg(job_.factors + indexed_row(own_row()));
  }

  template <class G>
  JK_DEVICE void activate() {
#pragma unroll 1
    for (int i = 0; i < kSide; ++i) {
      wait_for_next_row();
      auto values = widened(run(0, i));
      const auto ups = ups_of(i);
      repeat<kSide>([&](int j) { values[j] = G::value(values[j], ups[j]); });
      put(0, i, values);
    }
  }

  template <class G>
  JK_DEVICE void differentiate() {
    float factor_grad = 0;
#pragma unroll 1
    for (int i = 0; i < kSide; ++i) {
      wait_for_next_row();
      auto gates = widened(run(0, i)), ups = ups_of(i), values = widened(run(2, i));
      const float factor = __shfl_sync(kAllLanes, factor_, i, kLanesAcross);
      const float dot = pull_back<G>(gates.values, ups.values, values.values, factor);
      put(0, i, gates), put(1, i, ups), put(2, i, values);
      if (!job_.factors_grad) continue;
      const float sum = sum_over_lanes<kLanesAcross>(exists(i) ? dot : 0);
      if (i == own_row()) factor_grad = sum;
    }
    if (!job_.factors_grad) return;
    const int dots = ceil_div(job_.columns, kBlockSize) * kDotsPerBlock;
    store_if(down_ * kSide + own_row() < tile_.rows,
             job_.factors_grad + int64_t{indexed_row(own_row())} * dots +
                 column_ / (kLanesAcross * kSide),
             factor_grad);
  }

  JK_DEVICE void quantize(int slot) {
    const Quantize::Target& target = job_.targets[slot];
    const int64_t index = int64_t{band_of(job_.groups, tile_, tile_.first_m)} * target.band_stride +
                          tile_.first_n / kBlockSize;
    Run<T> runs[kSide];
    repeat<kSide>([&](int i) { runs[i] = run(slot, i); });
    if (target.floats.parts[0]) {
      repeat<kSide>(
          [&](int i) { store_run(exists(i), target.floats.at<T>(0, row(i), column_), runs[i]); });
    }
    share_magnitudes(runs);
    __syncthreads();
    const int side = threadIdx.x / kBlockSize, own = threadIdx.x % kBlockSize;
    const Scale scale = shared_.scales[side][own] =
        Scale::for_largest(largest_magnitude(side, own));
    if (Block* blocks = side ? target.by_columns : target.by_rows) {
      blocks[index].scales[own] = scale.scale;
    }
    __syncthreads();

    if (target.by_rows) {
      repeat<kSide>([&](int i) {
        const Scale scale = shared_.scales[0][down_ * kSide + i];
        store_codes(target.by_rows[index], down_ * kSide + i, across_ * kSide,
                    [&](int j) { return scale.divide(widened(runs[i])[j]); });
      });
    }
    if (target.by_columns) {
      repeat<kSide>([&](int j) {
        const Scale scale = shared_.scales[1][across_ * kSide + j];
        store_codes(target.by_columns[index], across_ * kSide + j, down_ * kSide,
                    [&](int i) { return scale.divide(widened(runs[i])[j]); });
      });
    }
  }

 private:
  using Values = Vector<float, kSide>;
  static constexpr int kPieces = sizeof(Run<T>) / kPieceBytes;

  // Squares side by side share their rows. Each lane keeps the factor of one, and its gradient.
  static JK_DEVICE int own_row() { return lane_index() % kSide; }

  JK_DEVICE Run<T>& run(int slot, int i) const { return shared_.squares[slot][i][threadIdx.x]; }
  JK_DEVICE int row(int i) const { return tile_.first_m + min(down_ * kSide + i, tile_.rows - 1); }

  JK_DEVICE int indexed_row(int i) const {
    return job_.x.row_indices ? __ldg(job_.x.row_indices + row(i)) : row(i);
  }

  JK_DEVICE bool exists(int i) const {
    return down_ * kSide + i < tile_.rows && column_ < job_.columns;
  }

  // An empty group takes the row's place, since the count must be a constant.
  static JK_DEVICE void wait_for_next_row() {
    sm80::wait_for_groups<kSide - 1>();
    sm80::commit_copies();
  }

  JK_DEVICE Values ups_of(int i) const {
    return job_.x.is_pair() ? widened(run(1, i)) : Values::all(1);
  }

  JK_DEVICE void put(int slot, int i, const Values& values) const {
    run(slot, i) = exists(i) ? Run<T>::from(values.values) : Run<T>{};
  }

  JK_DEVICE void share_magnitudes(const Run<T> (&runs)[kSide]) const {
    Bits<T> of_rows, of_columns = {};
    uint32_t words[kSide];
    repeat<kSide>([&](int i) {
      const auto bits = Bits<T>::magnitudes_of(runs[i]);
      words[i] = bits.largest_word();
      repeat<bits.kWords>(
          [&](int j) { of_columns.words[j] = bits.larger(of_columns.words[j], bits.words[j]); });
    });
    repeat<of_rows.kWords>([&](int i) {
      if constexpr (sizeof(T) == 2) {
        const uint32_t even = words[2 * i], odd = words[2 * i + 1];
        of_rows.words[i] = __vmaxu2(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
      } else {
        of_rows.words[i] = words[i];
      }
    });
    reinterpret_cast<Bits<T>&>(shared_.magnitudes[0][across_][down_]) = of_rows;
    reinterpret_cast<Bits<T>&>(shared_.magnitudes[1][down_][across_]) = of_columns;
  }

  // Of one row or column, or for a weight of the whole block.
  JK_DEVICE float largest_magnitude(int side, int own) const {
    using Word = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    uint32_t largest = 0;
    repeat<kSquares>([&](int i) {
      largest =
          max(largest, uint32_t{reinterpret_cast<const Word*>(shared_.magnitudes[side][i])[own]});
    });
    if (job_.kind == Kind::kWeight) {
      largest = __reduce_max_sync(kAllLanes, largest);
      if (lane_index() == 0) shared_.of_warps[threadIdx.x / kWarpSize] = largest;
      __syncthreads();
      repeat<kBlockSize / kWarpSize>([&](int i) { largest = max(largest, shared_.of_warps[i]); });
    }
    if constexpr (sizeof(T) == 2) {
      return unpack_pair<T>(largest).x;
    } else {
      return __uint_as_float(largest);
    }
  }

  const Quantize& job_;
  Shared<T>& shared_;
  const WorkTile& tile_;
  const int across_, down_, column_;
  float factor_ = 1;
};

// Equal groups need no table.
JK_DEVICE WorkTile locate(const Params& job) {
  if (job.groups.sizes) return job.scheduler.locate(blockIdx.x);
  const auto [band, across] = job.blocks_across.divide(blockIdx.x);
  const auto [entry, down] = job.blocks_down.divide(band);
  return {.first_m = entry * job.groups.rows + down * kBlockSize,
          .rows = job.groups.rows - down * kBlockSize,
          .first_n = across * kBlockSize,
          .group = 2 * entry,
          .steps = 1};
}

// Blocks load while others compute, so the more the better. Of a derivative's, only two fit.
template <class T, bool kActivates>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 && !kActivates ? 4 : 2)
    quantize(const __grid_constant__ Params job) {
  extern __shared__ __align__(kPanelRowBytes) char bytes[];
  const WorkTile tile = locate(job);
  if (tile.steps == 0) return;
  Square<T> square(job, *reinterpret_cast<Shared<T>*>(bytes), tile);
  square.template start_loads<kActivates>();
  if constexpr (!kActivates) {
    sm80::wait_for_copies();
    return square.quantize(0);
  }
  with_gate(job.activation, [&]<class G>() {
    job.kind == Kind::kActivate ? square.template activate<G>()
                                : square.template differentiate<G>();
  });
#pragma unroll 1
  for (int slot = 0; slot < 3; ++slot) {
    if (job.targets[slot].by_rows || job.targets[slot].by_columns) square.quantize(slot);
  }
}

}  // namespace

void launch_quantize(const Quantize& job, Launch where) {
  const Groups& groups = job.groups;
  if (job.factors_grad) {  // Rows of no group have no block.
    const size_t count = size_t(groups.entries) * groups.rows * ceil_div(job.columns, kBlockSize);
    check(cudaMemsetAsync(job.factors_grad, 0, count * kDotsPerBlock * sizeof(float), where.stream),
          "clear the factors' gradient");
  }
  const Problem problem = {.layout = Layout::kNT, .groups = groups, .n = job.columns};
  TileScheduler scheduler(problem, {kBlockSize, kBlockSize, kBlockSize}, where.workspace);
  scheduler.band_rows = kBlockSize;  // Neighbours read whole rows.
  const int64_t blocks =
      groups.sizes ? plan_tiles(groups, scheduler, where.stream) : scheduler.most_tiles(groups);
  require(blocks <= INT32_MAX, "a matrix must have fewer than 2^31 blocks");
  const Params params = {job, scheduler, Divisor(scheduler.column_tiles),
                         Divisor(scheduler.row_tiles(groups.rows))};
  const bool activates = job.kind == Kind::kActivate || job.kind == Kind::kActivationGrad;
  const int inputs = job.kind == Kind::kActivationGrad ? 3 : 1 + job.x.is_pair();
  with_floating_type<4>(job.type, [&]<class T>() {
    const unsigned bytes = sizeof(Shared<T>) + (inputs - 1) * sizeof(Shared<T>::squares);
    launch(activates ? quantize<T, true> : quantize<T, false>, {unsigned(blocks), kThreads, bytes},
           where.stream, params);
  });
}

}  // namespace jaxkern::gemm::fp8
