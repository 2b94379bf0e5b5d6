// The query gradient on Hopper in a fixed order, for `reproducible`. It finds the scores again:
//
//   query_grad += score_grads(queries @ keys.T, out_grads @ values.T) @ keys
#include "attention/backward/query_grad_epilogue.cuh"
#include "attention/backward/score_grads.cuh"
#include "attention/kv_producer_sm90.cuh"
#include "sm90/ones.cuh"

namespace jaxkern::attention {
namespace {

using namespace kv_producer;

template <class T, int kHead, Cap kCapping>
struct Shape {
  using Element = T;
  static constexpr int kHeadSize = kHead;
  static constexpr Cap kCap = kCapping;
  static constexpr int kConsumers = 2;
  static constexpr int kBlockKeys = kHead <= 64 ? 128 : 64;
  static constexpr int kStages = 4;
  static constexpr bool kIsGeneral = true;
  static constexpr bool kStagesBias = false;
  static constexpr bool kSplitsKv = false;
};

struct GradParams : Params {
  CUtensorMap out_grad;
  Statistics statistics;
  Excess excess;
  Gradients gradients;
};

template <class Config>
struct Shared : Buffers<Config> {
  SlabStatistics statistics[Config::kConsumers][kWarpsPerGroup];
  QueryTile<Config> queries[Config::kConsumers], out_grads[Config::kConsumers];
  OnesAlone<typename Config::Element> ones;

  JK_DEVICE void init() {
    Buffers<Config>::init();
    ones.init();
  }
};

template <class Config>
JK_DEVICE void produce(const GradParams& params, Shared<Config>& shared) {
  kv_producer::produce(params, shared, [&](const WorkTile& work, int consumer, Barrier& filled) {
    const auto [origin, kept_rows] = work.source(params.problem, consumer);
    auto &queries = shared.queries[consumer], &out_grads = shared.out_grads[consumer];
    Barrier& arrival = shared.trimmer.expect(
        filled, 2 * sizeof queries + sizeof shared.statistics[0], kept_rows, queries, out_grads);
    load_tile(queries, params.query, origin, arrival);
    load_tile(out_grads, params.out_grad, origin, arrival);
    const int sequence = params.problem.sequence(work.batch, work.head);
    load_bytes(shared.statistics[consumer],
               params.statistics.at(sequence, work.first_query_of(consumer)), arrival);
  });
}

template <class Config>
JK_DEVICE void consume(const GradParams& params, Shared<Config>& shared, int index) {
  using T = typename Config::Element;
  constexpr int kHeadSize = Config::kHeadSize, kBlockKeys = Config::kBlockKeys;
  // The widest that does not spill.
  constexpr int kPart = Config::kCap == Cap::kNeverHasOne && kBlockKeys == 64 ? 64 : 32;
  const Problem& problem = params.problem;
  const int warp = warp_in_group();
  const bool is_shifted = has_shifts(params.statistics);
  Mailbox<WorkTile>::Position work_at;
  Cursor<1> query_at;
  Cursor<Config::kStages> block_at;

  for (WorkTile work; (work = shared.work_tiles.receive(work_at)).walk.steps.size() > 0;) {
    const int first_query = work.first_query_of(index) + warp * kSlabRows;
    Fragment<kHeadSize> sums;
    Fragment<8> row_sums;
    sums.clear();
    row_sums.clear();
    shared.query_rings[index].wait(query_at);
#pragma unroll 1
    for (int step = work.walk.steps.begin; step < work.walk.steps.end; ++step) {
      const Block block = work.walk[step];
      const auto& keys = shared.keys[block_at.stage];
      Fragment<kBlockKeys> products, grads;
      shared.key_ring.wait(block_at);
      shared.value_ring.wait(block_at);
      start_gemm<kHeadSize>(products, shared.queries[index].rows(), keys.rows());
      start_gemm<kHeadSize>(grads, shared.out_grads[index].rows(),
                            shared.values[block_at.stage].rows());
      finish<0>(products, grads);
      shared.value_ring.release(block_at);

      PackedFragment<T, kBlockKeys> score_grads;
      const Patch<Rows::kQueries> patch = {fresh(work.batch), work.head, fresh(first_query),
                                           block.index * kBlockKeys};
      Differentiation<Config::kCap>{problem,    params.mask_bits, work.band,
                                    work.scale, is_shifted,       params.excess}
          .template run_in_parts<T, kPart>(
              patch, block.is_mixed, shared.statistics[index] + warp, products, grads, GlobalBias(),
              [&](int column, auto, auto&, auto& part) { score_grads.set_part(column, part); });

      start_accumulating_gemm<kBlockKeys>(sums, score_grads, keys.columns());
      start_accumulating_gemm<kBlockKeys>(row_sums, score_grads, shared.ones.operand());
      finish<0>(sums, row_sums);
      shared.key_ring.release(block_at);
      block_at.advance();
    }
    shared.query_rings[index].release(query_at);
    query_at.advance();

    QueryGradWriter<T> writer(problem, params.gradients, params.statistics, params.excess,
                              work.batch, work.head, first_query, row_sums.first_column());
    writer.write(sums);
    writer.finish();
  }
}

template <class Config>
__global__ void __launch_bounds__(Roles<Config::kConsumers>::kThreads, 1)
    query_grad(const __grid_constant__ GradParams params) {
  Roles<Config::kConsumers>::template run<Shared<Config>>(
      params.problem.has_lengths(), [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { consume(params, shared, index); });
}

}  // namespace

void query_grad_sm90(const Pass& pass, const Gradients& gradients) {
  const auto run = [&]<class Config>(Config) {
    const GradParams params = {make_params<Config>(pass), tensor_map(gradients.out, kWarpgroupRows),
                               pass.workspace.statistics, pass.workspace.excess, gradients};
    launch(query_grad<Config>, launch_shape<Config>(params, sizeof(Shared<Config>)), pass.stream,
           params);
  };
  const int size = pass.problem.sizes.widest_head();
  with_floating_type<2>(pass.problem.type, [&]<class T>() {
    const auto run_sized = [&]<Cap kCap>() {
      size <= 64 ? run(Shape<T, 64, kCap>()) : run(Shape<T, 128, kCap>());
    };
    if (pass.problem.softcap) return run_sized.template operator()<Cap::kSumsExcess>();
    run_sized.template operator()<Cap::kNeverHasOne>();
  });
}

}  // namespace jaxkern::attention
