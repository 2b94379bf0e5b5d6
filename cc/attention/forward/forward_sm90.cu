// Picks the forward kernel's tile shape.
#include "attention/forward/forward_kernel_sm90.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead, int kGroups, int kKeys, int kBuffers, Tier kOptions = Tier::kPlain>
struct Shape {
  using Element = T;
  static constexpr int kHeadSize = kHead;  // Narrower heads are padded with zeros.
  static constexpr int kConsumers = kGroups;
  static constexpr int kBlockKeys = kKeys;
  static constexpr int kStages = kBuffers;
  static constexpr Tier kTier = kOptions;
  static constexpr bool kIsGeneral = kTier != Tier::kPlain;
  static constexpr bool kStagesBias = kTier == Tier::kStagedBias;
  static constexpr bool kTakesBias = kTier == Tier::kGeneral || kStagesBias;
  // The others are chosen only for many tiles.
  static constexpr bool kSplitsKv = kGroups == 2 && (kTier == Tier::kPlain || kTakesBias);
  // Frees the queries' buffer for the next tile at once.
  static constexpr bool kQueriesInRegisters = kGroups == 2 && kHead <= (kTakesBias ? 64 : 128);
  static constexpr bool kTakesMask = !kQueriesInRegisters || kHead <= 64;  // Both would spill.
  // Two consumers with narrow heads leave the tensor cores idle anyway.
  static constexpr bool kUsesPingPong = kGroups == 3 || kHead > 64;
};

// With narrow heads and a staged bias, the code that splits keys costs a tenth even when unused.
template <class Config>
struct Unsplit : Config {
  static constexpr bool kSplitsKv = false;
};

// With narrow heads the softmax is the limit, and a third consumer speeds it up by a sixth. But
// taller tiles waste more on the diagonal, past the last query and in the grid's last wave.
bool prefers_three_consumers(const Problem& problem) {
  const Sizes& sizes = problem.sizes;
  const SlidingWindow& window = problem.window;
  const bool is_banded = window.right < SlidingWindow::kUnbounded;
  const int multiprocessors = multiprocessor_count();
  const auto cost = [&](int rows) {
    const int tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, rows);
    const int64_t hidden = is_banded ? std::min(sizes.queries, sizes.keys) / 2 : 0;
    const int64_t keys = std::min(sizes.keys - hidden, window.left + window.right + rows / 2);
    return double(ceil_div(tiles, multiprocessors)) * rows * (keys + (is_banded ? rows / 2 : 0));
  };
  return cost(192) < 1.17 * cost(128);
}

template <class T>
void launch_for(const Pass& pass) {
  const auto run = [&]<class Config>(Config) { forward::launch_kernel<Config>(pass); };
  const int size = pass.problem.sizes.widest_head();
  const bool may_split = pass.workspace.split_kv.count > 1;
  if (can_stage_bias(pass.problem)) {
    using Narrow = Shape<T, 64, 2, 128, 3, Tier::kStagedBias>;
    if (size <= 64 && !may_split) return run(Unsplit<Narrow>());
    if (size <= 64) return run(Narrow());
    return run(Shape<T, 128, 2, 128, 2, Tier::kStagedBias>());
  }
  if (!pass.problem.is_plain()) {
    if (pass.problem.is_light() && !may_split) {
      if (size <= 64) return run(Shape<T, 64, 2, 128, 4, Tier::kLight>());
      if (size <= 128 && !pass.problem.mask) return run(Shape<T, 128, 2, 128, 3, Tier::kLight>());
    }
    if (size <= 64) return run(Shape<T, 64, 2, 128, 3, Tier::kGeneral>());
    if (size <= 128 && SoftCap::serves(pass.problem) && !pass.problem.mask && !may_split) {
      return run(Shape<T, 128, 2, 128, 3, Tier::kCapped>());
    }
    if (size <= 128) return run(Shape<T, 128, 2, 128, 2, Tier::kGeneral>());
    return run(Shape<T, 256, 2, 64, 2, Tier::kGeneral>());
  }
  if (size <= 64 && prefers_three_consumers(pass.problem)) return run(Shape<T, 64, 3, 128, 4>());
  if (size <= 64 && pass.problem.sizes.keys <= 64) return run(Shape<T, 64, 2, 64, 4>());
  if (size <= 64) return run(Shape<T, 64, 2, 128, 4>());
  if (size <= 96) return run(Shape<T, 96, 2, 128, 3>());
  if (size <= 128) return run(Shape<T, 128, 2, 128, 3>());
  if (size <= 192) return run(Shape<T, 192, 2, 96, 2>());
  return run(Shape<T, 256, 2, 80, 2>());
}

}  // namespace

void forward_sm90(const Pass& pass) {
  with_floating_type<2>(pass.problem.type, [&]<class T>() { launch_for<T>(pass); });
}

}  // namespace jaxkern::attention
