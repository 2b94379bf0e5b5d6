// Picks the forward kernel's tile shape.
#include "attention/forward_kernel_sm90.cuh"

namespace jaxkern::attention {
namespace {

template <class T, int kHead, int kGroups, int kKeys, int kBuffers>
struct Tiling {
  using Element = T;
  static constexpr int kHeadSize = kHead;  // Narrower heads are padded with zeros.
  static constexpr int kConsumers = kGroups;
  static constexpr int kBlockKeys = kKeys;
  static constexpr int kStages = kBuffers;
  // Frees the queries' buffer for the next tile at once.
  static constexpr bool kQueriesInRegisters = kGroups == 2 && kHead <= 128;
  // Two consumers with narrow heads leave the tensor cores idle anyway.
  static constexpr bool kTakesTurns = kGroups == 3 || kHead > 64;
};

// With narrow heads the softmax is the limit, and a third consumer speeds it up by a sixth. But
// taller tiles waste more on the diagonal, past the last query and in the grid's last wave.
bool prefers_three_consumers(const Problem& problem) {
  const Sizes& sizes = problem.sizes;
  const int multiprocessors = multiprocessor_count();
  const auto cost = [&](int rows) {
    const int tiles = sizes.batch * sizes.heads * ceil_div(sizes.queries, rows);
    const int hidden = problem.is_causal ? std::min(sizes.queries, sizes.keys) / 2 : 0;
    const int keys = sizes.keys - hidden + (problem.is_causal ? rows / 2 : 0);
    return double(ceil_div(tiles, multiprocessors)) * rows * keys;
  };
  return cost(192) < 1.17 * cost(128);
}

template <class T>
void launch_for(const Problem& problem, int* counter, cudaStream_t stream) {
  const auto run = [&]<class Config>(Config) {
    forward::launch_kernel<Config>(problem, counter, stream);
  };
  const int size = problem.sizes.widest_head();
  if (size <= 64 && prefers_three_consumers(problem)) return run(Tiling<T, 64, 3, 128, 4>());
  if (size <= 64) return run(Tiling<T, 64, 2, 128, 4>());
  if (size <= 96) return run(Tiling<T, 96, 2, 128, 3>());
  if (size <= 128) return run(Tiling<T, 128, 2, 128, 3>());
  if (size <= 192) return run(Tiling<T, 192, 2, 96, 2>());
  return run(Tiling<T, 256, 2, 80, 2>());
}

}  // namespace

void launch_forward(const Problem& problem, void* workspace, cudaStream_t stream) {
  with_floating_type<2>(problem.type, [&]<class T>() {
    launch_for<T>(problem, static_cast<int*>(workspace), stream);
  });
}

}  // namespace jaxkern::attention
