// Softmax and log softmax over the middle axis of [row, width, inner], without a transpose.
//
// A block copies a strip of adjacent columns into shared memory, for the whole width or a piece of
// it. A thread has one vector of the columns at every few steps along the width, so that accesses
// run along `inner` while the reductions run across the threads that share a vector.
#include <algorithm>
#include <bit>
#include <climits>
#include <functional>

#include "common/require.h"
#include "common/rows/engine.cuh"
#include "common/rows/exponentials.cuh"
#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {
namespace {

constexpr int kMaxStripThreads = 256;
constexpr int kPieceWidth = 256;
constexpr int kAlwaysFittingWidth = 1024;  // On any GPU, with the narrowest strip.

struct StripPlan {
  Strided strided;
  int width;
  int64_t vectors;  // Of columns, in all rows together.
  int lanes;        // Vectors in a strip: a power of two.
  int piece_width, pieces;
  int second_input, exchange;  // Offsets into shared memory.
};

// One thread's part of a strip.
template <class F>
class Strip {
 public:
  using Real = typename F::Real;
  static constexpr int kLength = F::kLength;
  using Values = Vector<Real, kLength>;

  JK_DEVICE Strip(const StripPlan& plan, char* shared) : plan_(plan), shared_(shared) {
    const int strips = gridDim.x / plan.pieces;
    const int64_t vector = int64_t{blockIdx.x % strips} * plan.lanes + threadIdx.x % plan.lanes;
    column_ = vector * kLength;
    piece_ = blockIdx.x / strips;
    first_ = piece_ * plan.piece_width + threadIdx.x / plan.lanes;
    step_ = blockDim.x / plan.lanes;
    exists_ = vector < plan.vectors;
    const int end = min((piece_ + 1) * plan.piece_width, plan.width);
    count_ = exists_ && first_ < end ? ceil_div(end - first_, step_) : 0;
    row_ = column_ / plan.strided.inner;
    start_ = column_ + (row_ * (plan.width - 1) + first_) * plan.strided.inner;
  }

  JK_DEVICE bool exists() const { return exists_; }
  JK_DEVICE bool leads() const { return exists_ && threadIdx.x < plan_.lanes; }
  JK_DEVICE int piece() const { return piece_; }
  JK_DEVICE int64_t column(int i) const { return column_ + i; }  // Into [row, inner].

  // Calls visit(k) for each of the thread's steps along the width.
  template <class Visit>
  JK_DEVICE void for_each_step(Visit visit) const {
#pragma unroll(kLength == 1 ? 4 : 1)
    for (int k = 0; k < count_; ++k) visit(k);
  }

  JK_DEVICE void fetch(int input, Array array) const {
    with_type(array, [&]<class T>() {
      if constexpr (kLength * sizeof(T) >= 4) {
        for_each_step([&](int k) {
          sm80::copy_async<kLength * sizeof(T)>(slot<T>(input, k), element<T>(array, k));
        });
      } else {
        // Too small for an asynchronous copy, so registers keep the loads in flight.
        constexpr int kAtOnce = 16;
        for (int first = 0; first < count_; first += kAtOnce) {
          Stored<T, kLength> loaded[kAtOnce];
          repeat<kAtOnce>([&](int i) {
            loaded[i] =
                Stored<T, kLength>::load_global(element<T>(array, min(first + i, count_ - 1)));
          });
          repeat<kAtOnce>([&](int i) {
            if (first + i < count_) loaded[i].store_shared(slot<T>(input, first + i));
          });
        }
      }
    });
  }

  JK_DEVICE Values read(int input, Array array, int k) const {
    Values values;
    with_type(array, [&]<class T>() {
      Stored<T, kLength>::load_shared(slot<T>(input, k)).to(&values[0]);
    });
    return values;
  }

  JK_DEVICE void write(Array array, int k, const Values& values) const {
    with_type(array, [&]<class T>() {
      Stored<T, kLength>::from(&values[0]).store_global(element<T>(array, k));
    });
  }

  // Overwrites the fetched elements at which the mask is false.
  JK_DEVICE void hide(int input, Array array, const Broadcast& mask, float filler) const {
    if (!mask || !exists_) return;
    const int64_t inner_column = column_ - row_ * plan_.strided.inner;
    const uint8_t* shown = static_cast<const uint8_t*>(mask.array.data) + mask.offset(row_) +
                           inner_column * mask.column_stride;
    with_type(array, [&]<class T>() {
      for_each_step([&](int k) {
        const uint8_t* flags = shown + (first_ + k * step_) * plan_.strided.mask_stride;
        repeat<kLength>([&](int i) {
          if (!flags[i * mask.column_stride]) slot<T>(input, k)[i] = T(filler);
        });
      });
    });
  }

  // Combines each column's values over the block. Every thread calls it and gets the result.
  template <class Combine>
  JK_DEVICE void reduce(Values& values, Combine combine) const {
    for (int distance = plan_.lanes; distance < kWarpSize; distance *= 2) {
      repeat<kLength>([&](int i) {
        values[i] = combine(values[i], __shfl_xor_sync(kAllLanes, values[i], distance));
      });
    }
    const int apart = max(plan_.lanes, kWarpSize), parts = blockDim.x / apart;
    if (parts == 1) return;
    Values* const exchange =
        reinterpret_cast<Values*>(shared_ + plan_.exchange) + threadIdx.x % plan_.lanes;
    if (threadIdx.x % apart < plan_.lanes) exchange[threadIdx.x / apart * plan_.lanes] = values;
    __syncthreads();
    values = exchange[0];
    for (int part = 1; part < parts; ++part) {
      const Values other = exchange[part * plan_.lanes];
      repeat<kLength>([&](int i) { values[i] = combine(values[i], other[i]); });
    }
    __syncthreads();
  }

 private:
  template <class Run>
  static JK_DEVICE void with_type(Array array, Run run) {
    F::with_type(array.type, run);
  }

  template <class T>
  JK_DEVICE T* slot(int input, int k) const {
    return reinterpret_cast<T*>(shared_ + input * plan_.second_input) +
           (k * blockDim.x + threadIdx.x) * kLength;
  }

  template <class T>
  JK_DEVICE T* element(Array array, int k) const {
    return static_cast<T*>(array.data) + start_ + k * (step_ * plan_.strided.inner);
  }

  const StripPlan& plan_;
  char* shared_;
  int64_t column_, row_, start_;
  int piece_, first_, step_, count_;
  bool exists_;
};

// Each column's largest element.
template <class F>
JK_DEVICE typename F::Values find_maxima(const Strip<F>& strip, Array x) {
  auto maxima = F::Values::all(Exponentials<F>().maximum);
  strip.for_each_step([&](int k) {
    const auto values = strip.read(0, x, k);
    repeat<F::kLength>([&](int i) { maxima[i] = max(maxima[i], values[i]); });
  });
  strip.reduce(maxima, [](auto a, auto b) { return max(a, b); });
  return maxima;
}

template <class F>
struct Forward {
  using Params = SoftmaxForward;
  using Statistic = Exponentials<F>;
  using Values = typename F::Values;
  static constexpr int kLength = F::kLength;

  const Params& p;
  const Strip<F>& strip;
  Statistic of_columns[kLength];

  static Inputs inputs(const Params& p) { return {p.x}; }

  JK_DEVICE void load() const {
    strip.fetch(0, p.x);
    sm80::wait_for_copies();
    strip.hide(0, p.x, p.mask, -kInfinity);
  }

  JK_DEVICE void summarize() {
    const Values maxima = find_maxima(strip, p.x);
    Values sums = {};
    strip.for_each_step([&](int k) {
      const Values x = strip.read(0, p.x, k);
      repeat<kLength>([&](int i) { sums[i] += exponential<F>(x[i] - maxima[i]); });
    });
    strip.reduce(sums, std::plus());
    repeat<kLength>([&](int i) { of_columns[i] = {maxima[i], sums[i]}; });
  }

  template <bool kIsLog>
  JK_DEVICE void write() const {
    Values normalizers;
    repeat<kLength>([&](int i) { normalizers[i] = of_columns[i].normalizer(kIsLog); });
    strip.for_each_step([&](int k) {
      const Values x = strip.read(0, p.x, k);
      Values out;
      repeat<kLength>(
          [&](int i) { out[i] = of_columns[i].template finish<kIsLog>(x[i], normalizers[i]); });
      if (p.mask) restore_hidden(x, out, kIsLog);
      strip.write(p.out, k, out);
    });
  }
};

template <class F>
struct Backward {
  using Params = SoftmaxBackward;
  using Statistic = GradientSums<F>;
  using Values = typename F::Values;
  static constexpr int kLength = F::kLength;

  const Params& p;
  const Strip<F>& strip;
  Statistic of_columns[kLength];

  static Inputs inputs(const Params& p) { return {p.x, p.out_grad}; }

  JK_DEVICE void load() const {
    strip.fetch(0, p.x);
    strip.fetch(1, p.out_grad);
    sm80::wait_for_copies();
    strip.hide(0, p.x, p.mask, -kInfinity);
    strip.hide(1, p.out_grad, p.mask, 0);
  }

  JK_DEVICE void summarize() {
    const Values maxima = find_maxima(strip, p.x);
    Values sums = {}, grads = {};
    with_flag(p.log, [&]<bool kIsLog>() {
      strip.for_each_step([&](int k) {
        const Values x = strip.read(0, p.x, k), grad = strip.read(1, p.out_grad, k);
        repeat<kLength>([&](int i) {
          const auto weight = exponential<F>(x[i] - maxima[i]);
          sums[i] += weight;
          if (kIsLog) grads[i] += grad[i];
          if (!kIsLog && x[i] != -kInfinity) grads[i] += weight * grad[i];
        });
      });
    });
    strip.reduce(sums, std::plus());
    strip.reduce(grads, std::plus());
    repeat<kLength>([&](int i) {
      of_columns[i] = {{maxima[i], sums[i]}, p.log ? 0 : grads[i], p.log ? grads[i] : 0};
    });
  }

  template <bool kIsLog>
  JK_DEVICE void write() const {
    LogitGradient<F> gradients[kLength];
    repeat<kLength>([&](int i) { gradients[i] = LogitGradient<F>(of_columns[i]); });
    strip.for_each_step([&](int k) {
      const Values x = strip.read(0, p.x, k);
      Values grad = strip.read(1, p.out_grad, k);
      repeat<kLength>([&](int i) { grad[i] = gradients[i].template at<kIsLog>(x[i], grad[i]); });
      strip.write(p.x_grad, k, grad);
    });
  }
};

template <class Pass>
struct StripParams {
  typename Pass::Params params;
  StripPlan plan;
  Phase phase;
  Pieces<typename Pass::Statistic> pieces;
};

template <template <class> class Pass, class F>
__global__ void __launch_bounds__(kMaxStripThreads, sizeof(typename F::Real) == 4 ? 3 : 2)
    strip_kernel(const __grid_constant__ StripParams<Pass<F>> launch) {
  extern __shared__ __align__(16) char strip_shared[];
  const Strip<F> strip(launch.plan, strip_shared);
  Pass<F> pass = {launch.params, strip};
  pass.load();
  if (launch.phase != Phase::kWrite) {
    pass.summarize();
  } else if (strip.exists()) {
    repeat<F::kLength>([&](int i) { pass.of_columns[i] = launch.pieces.total(strip.column(i)); });
  }
  if (launch.phase != Phase::kSummarize) {
    with_flag(launch.params.log, [&]<bool kIsLog>() { pass.template write<kIsLog>(); });
  } else if (strip.leads()) {
    repeat<F::kLength>(
        [&](int i) { launch.pieces.of(strip.column(i), strip.piece()) = pass.of_columns[i]; });
  }
}

struct Ignore {
  JK_DEVICE void operator()(int64_t, const auto&) const {}
};

template <template <class> class Pass, class F>
void launch_strips(const typename Pass<F>::Params& params, Shape shape, Strided strided,
                   Context context) {
  const auto [first, second, _] = Pass<F>::inputs(params).arrays;
  const int first_bytes = F::kLength * size_of(first.type);
  const int vector_bytes = first_bytes + (second ? F::kLength * size_of(second.type) : 0);
  const int lanes_in_sector = 32 / first_bytes;
  const int64_t columns = shape.rows() * strided.inner;
  StripPlan plan = {strided, shape.width, columns / F::kLength};

  // Strips are as wide as leaves room for several blocks, and at least one sector of memory.
  const auto lanes_within = [&](int bytes) { return bytes / vector_bytes / shape.width; };
  const bool is_split = shape.width > kAlwaysFittingWidth &&
                        lanes_within(max_shared_bytes() - (32 << 10)) < lanes_in_sector;
  plan.piece_width = is_split ? kPieceWidth : shape.width;
  plan.pieces = ceil_div(shape.width, plan.piece_width);
  const int for_full_lines = std::min(4 * lanes_in_sector, lanes_within(64 << 10));
  plan.lanes = is_split ? 4 * lanes_in_sector : std::max(lanes_within(32 << 10), for_full_lines);
  plan.lanes = std::bit_floor<unsigned>(std::clamp(plan.lanes, lanes_in_sector, kMaxStripThreads));
  plan.lanes = std::min<int64_t>(plan.lanes, std::bit_ceil<uint64_t>(plan.vectors));

  const int strip_vectors = plan.lanes * plan.piece_width;
  const bool is_long = F::kLength == 1 || strip_vectors * vector_bytes > (48 << 10);
  const int threads = std::max(plan.lanes, is_long ? kMaxStripThreads : kMaxStripThreads / 2);
  const int slots = round_up(strip_vectors, threads);
  plan.second_input = slots * first_bytes;
  plan.exchange = slots * vector_bytes;
  const int exchanging = threads / std::max(plan.lanes, kWarpSize) * plan.lanes;
  const unsigned shared_bytes = plan.exchange + exchanging * sizeof(typename Strip<F>::Values);
  const int64_t blocks = ceil_div(plan.vectors, plan.lanes) * plan.pieces;
  require(blocks <= INT_MAX, "the array is too large for one launch");

  using Statistic = typename Pass<F>::Statistic;
  const Pieces<Statistic> pieces = {static_cast<Statistic*>(context.workspace), plan.pieces};
  const auto run = [&](Phase phase) {
    jaxkern::launch(strip_kernel<Pass, F>, {unsigned(blocks), unsigned(threads), shared_bytes},
                    context.stream, {params, plan, phase, pieces});
  };
  if (!is_split) return run(Phase::kWhole);
  run(Phase::kSummarize);
  launch_merge(pieces, columns, Ignore(), context.stream);
  run(Phase::kWrite);
}

// A vector may not straddle two steps along the width, so `inner` limits its length.
template <template <class> class Pass, class Params>
void launch_pass(const Params& params, Shape shape, Strided strided, Context context,
                 Arrays streamed) {
  const auto run = [&]<class F>(F) { launch_strips<Pass, F>(params, shape, strided, context); };
  if (has_float64(streamed)) return run(Format<double, 1>());
  if (strided.inner % 8 == 0) return with_float_format(streamed, run);
  if (strided.inner % 4 == 0) return run(Format<float, 4>());
  with_float_format(streamed, [&]<class F>(F) { run(typename F::Scalar()); });
}

}  // namespace

size_t strided_workspace_bytes(Shape shape, int64_t inner) {
  const int pieces = shape.width > kAlwaysFittingWidth ? ceil_div(shape.width, kPieceWidth) : 0;
  return std::max<size_t>(shape.rows() * inner * pieces, 1) * kMaxStatisticBytes;
}

void launch(const SoftmaxForward& p, Shape shape, Strided strided, Context context) {
  launch_pass<Forward>(p, shape, strided, context, {p.x, p.out});
}

void launch(const SoftmaxBackward& p, Shape shape, Strided strided, Context context) {
  launch_pass<Backward>(p, shape, strided, context, {p.x, p.out_grad, p.x_grad});
}

}  // namespace jaxkern::rowwise
