// Decoding from a wide latent cache (MLA) on Hopper.
//
// A block takes a part of the line for 64 queries. Their output fills two consumers' registers, so
// the first finds the weights and hands them to the second, and each multiplies half of the values.
#include "kv_cache/cached_rows.cuh"
#include "kv_cache/decode_common.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::kv_cache {
namespace {

using namespace sm90;
using Team = Roles<2>;

constexpr int kRows = kWarpgroupRows, kStepSlots = 64, kHalfColumns = 256, kStages = 2;
constexpr int kWarpsPerStep = kStepSlots / kWarpSize;

template <class T>
struct Shared {
  sm90::Tile<T, kRows, kMaxLatentSize> queries;
  sm90::Tile<T, kStepSlots, kMaxLatentSize> slots[kStages];
  // From each thread of the first consumer to the same of the second.
  uint4 weights[kStepSlots / 16][kWarpgroupSize];
  RowValues corrections[kWarpgroupSize];
  int met_bad_page[kStages][kStepSlots];

  Ring<1> query_ring;
  Ring<kStages, ReadBy::kLanes> slot_ring;
  Ring<1, ReadBy::kLanes> weight_ring;

  JK_DEVICE void init() {
    query_ring.init(kRows, kWarpsPerGroup);
    slot_ring.init(kStepSlots, Team::kConsumerWarps);
    weight_ring.init(kWarpgroupSize, kWarpsPerGroup);
  }
};

// Calls visit(tile, live, steps, partial) for each partial result of this block.
JK_DEVICE void for_each_own(const DecodeParams& params, bool reports, auto visit) {
  const SplitKv& split = params.split;
  const int within = blockIdx.x % split.warps_per_part;
  for_each_partial<kStepSlots>(
      params, blockIdx.x / split.warps_per_part, reports && within == 0,
      [&](int sequence, const Live& live, Range steps, int partial) {
        const OutputTile tile = {sequence, within / split.tiles, within % split.tiles * kRows, 0};
        visit(tile, live, Range{warp_uniform(steps.begin), warp_uniform(steps.end)}, partial);
      });
}

// Two warps take each step, so that they wait for their copies while the other two issue theirs.
template <class T>
JK_DEVICE void produce(const DecodeParams& params, Shared<T>& shared, int warp) {
  const Decode& decode = params.decode;
  const Caches& caches = decode.caches;
  const int first_row = warp % kWarpsPerStep * kWarpSize, own_row = first_row + lane_index();
  Cursor<kStages> at;
  Cursor<1> query_at;
  for_each_own(params, warp == 0, [&](OutputTile tile, const Live& live, Range steps, int) {
    const int owner = caches.owner_of(tile.sequence);
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step, at.advance()) {
      if (at.stage != warp / kWarpsPerStep) continue;
      const int slot = live.slots.begin + step * kStepSlots + own_row;
      const int row = slot < live.slots.end ? caches.row_of(owner, slot) : Caches::kNoRow;
      Barrier& filled = shared.slot_ring.acquire(at);
      const auto rows = cached_rows<kWarpSize>(shared.slots[at.stage], first_row);
      rows.copy(RowSource::of<T>(caches, caches.keys, tile.key_head), row);
      shared.met_bad_page[at.stage][own_row] = slot < live.slots.end && row == Caches::kNoRow;
      if (step == steps.begin) {
        shared.query_ring.acquire(query_at);
        const ScatteredRows<T> queries = query_rows<T>(decode, live, tile, own_row, 0);
        cached_rows<kWarpSize>(shared.queries, first_row)
            .copy({queries.origin, queries.stride, queries.columns}, queries.lanes_row);
      }
      sm80::wait_for_copies();
#pragma unroll 1
      for (int i = 0; caches.is_fp8 && i < kWarpSize; i += 8) {
        cached_rows<8>(shared.slots[at.stage], first_row + i).widen();
      }
      publish_to_async_units();
      filled.arrive();
      if (step == steps.begin) shared.query_ring.filled(query_at).arrive();
    }
    query_at.advance();
  });
}

template <class T>
class Consumer {
 public:
  JK_DEVICE Consumer(const DecodeParams& params, Shared<T>& shared)
      : params_(params), shared_(shared) {}

  JK_DEVICE void lead() {
    Cursor<1> query_at;
    for_each_own(params_, false, [&](OutputTile tile, const Live& live, Range steps, int partial) {
      tile.first_row += warp_in_group() * kFragmentRows;
      const ScoreMod score_mod(params_.decode, live, tile);
      OnlineSoftmax softmax;
      int is_bad = live.is_bad;
      out_.clear();
      shared_.query_ring.wait(query_at);
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        Fragment<kStepSlots> scores;
        shared_.slot_ring.wait(at_);
        start_gemm<kMaxLatentSize>(scores, shared_.queries.rows(), shared_.slots[at_.stage].rows());
        const int* met_bad_page = shared_.met_bad_page[at_.stage] + lane_index();
        is_bad |= met_bad_page[0] | met_bad_page[kWarpSize];
        finish<0>(scores);
        if (step + 1 == steps.end) shared_.query_ring.release(query_at);
        score_mod.apply(scores, live.slots.begin + step * kStepSlots);
        const RowValues correction = to_weights(softmax, scores);
        auto weights = scores.template pack<T>();
        send(weights, correction);
        add_values(weights, correction, 0);
      }
      query_at.advance();
      const PartialTile target(params_, tile, partial);
      target.write(softmax.denominators(), __any_sync(kAllLanes, is_bad));
      store(out_, {1, 1}, target.values());
    });
  }

  JK_DEVICE void follow() {
    for_each_own(params_, false, [&](OutputTile tile, const Live&, Range steps, int partial) {
      out_.clear();
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        PackedFragment<T, kStepSlots> weights;
        const RowValues correction = receive(weights);
        shared_.slot_ring.wait(at_);
        add_values(weights, correction, kHalfColumns);
      }
      tile.first_row += warp_in_group() * kFragmentRows, tile.first_column = kHalfColumns;
      store(out_, {1, 1}, PartialTile(params_, tile, partial).values());
    });
  }

 private:
  using Weights = PackedFragment<T, kStepSlots>;

  JK_DEVICE void send(const Weights& weights, RowValues correction) {
    Barrier& filled = shared_.weight_ring.acquire(weight_at_);
    repeat<kStepSlots / 16>([&](int i) {
      const uint32_t* four = weights.pairs + 4 * i;
      shared_.weights[i][thread_] = {four[0], four[1], four[2], four[3]};
    });
    shared_.corrections[thread_] = correction;
    filled.arrive();
    weight_at_.advance();
  }

  JK_DEVICE RowValues receive(Weights& weights) {
    shared_.weight_ring.wait(weight_at_);
    repeat<kStepSlots / 16>([&](int i) {
      const uint4 four = shared_.weights[i][thread_];
      memcpy(weights.pairs + 4 * i, &four, sizeof four);
    });
    const RowValues correction = shared_.corrections[thread_];
    shared_.weight_ring.release(weight_at_);
    weight_at_.advance();
    return correction;
  }

  JK_DEVICE void add_values(Weights& weights, RowValues correction, int first_column) {
    out_.scale_rows(correction);
    start_accumulating_gemm<kStepSlots>(out_, weights,
                                        shared_.slots[at_.stage].columns(first_column));
    finish<0>(out_);
    shared_.slot_ring.release(at_);
    at_.advance();
  }

  const DecodeParams& params_;
  Shared<T>& shared_;
  const int thread_ = threadIdx.x % kWarpgroupSize;
  Cursor<kStages> at_;
  Cursor<1> weight_at_;
  Fragment<kHalfColumns> out_;
};

template <class T>
__global__ void __launch_bounds__(Team::kThreads, 1)
    decode_latent(const __grid_constant__ DecodeParams params) {
  auto& shared = sm90::dynamic_shared<Shared<T>>();
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  constexpr int kProducerRegisters = 72;
  if (const int warpgroup = warp_uniform(threadIdx.x / kWarpgroupSize); warpgroup == 0) {
    give_registers<kProducerRegisters>();
    produce(params, shared, warp_index());
  } else {
    Team::become_consumer<kProducerRegisters>();
    Consumer<T> consumer(params, shared);
    warpgroup == 1 ? consumer.lead() : consumer.follow();
  }
}

}  // namespace

bool suits_latent_sm90(const Decode& decode) {
  const DecodeSizes& sizes = decode.sizes;
  return sizes.is_wide() && sizes.head_size % 8 == 0 && sizes.value_size <= 2 * kHalfColumns &&
         size_of(decode.caches.type) == 2 && is_hopper();
}

void launch_latent_sm90(const Decode& decode, const Partials& partials, cudaStream_t stream) {
  const SplitKv split =
      SplitKv::over(usable_blocks(decode, multiprocessor_count()), decode.sizes, kRows);
  with_floating_type<2>(decode.caches.type, [&]<class T>() {
    const unsigned blocks = split.parts * split.warps_per_part;
    launch(decode_latent<T>, {blocks, Team::kThreads, sizeof(Shared<T>)}, stream,
           {decode, split, partials});
  });
  launch_combine(decode, split, partials, stream);
}

}  // namespace jaxkern::kv_cache
