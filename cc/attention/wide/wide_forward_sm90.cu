// The forward pass for wide heads on Hopper, in one kernel and without strips.
//
// A tile's queries stay in shared memory, and keys and values pass by a panel at a time. Registers
// hold 256 features of its output, so wider values make two work tiles that each find the scores.
#include "attention/forward/epilogue.cuh"
#include "attention/forward/softmax_sm80.cuh"
#include "attention/options/dropout.cuh"
#include "attention/wide/pipeline_sm90.cuh"

namespace jaxkern::attention {
namespace {

using namespace wide;
using sm90::kPanelColumns;

constexpr int kStages = 6, kOutPanels = 4;

struct Params {
  CUtensorMap query, key, value;
  Problem problem;
  MaskBits mask_bits;
  BlockLists lists;
  TileScheduler scheduler;
  int parts;  // Of the values' features.
  int* tile_counter;
};

// One without steps ends the kernel.
struct WorkTile {
  TileIndex at;
  Range value_panels;
  Band band;
  Walk walk;

  static JK_DEVICE WorkTile of(const Params& params, int work_index) {
    const Problem& problem = params.problem;
    const auto [sequence, rank] = params.scheduler[work_index];
    const TileIndex at = locate({sequence, rank / params.parts}, tiling(), problem.sizes,
                                takes_batch_first(problem));
    const int panels = count_panels(problem.sizes.value_size), part = rank % params.parts;
    const Band band = Band::of(problem, at.batch);
    return {at,
            {panels * part / params.parts, panels * (part + 1) / params.parts},
            band,
            tiling().walk(band, params.lists, at.batch, at.head, at.tile)};
  }
};

template <class T>
struct Shared {
  Panel<T> queries[kMaxHeadSize / kPanelColumns];
  Panel<T> stages[kStages];
  sm90::Ring<1> query_ring;
  sm90::Ring<kStages> ring;
  sm90::Mailbox<WorkTile> work_tiles;
  sm90::Trimmer trimmer;

  JK_DEVICE void init() {
    query_ring.init(1, Roles::kConsumerWarps);
    ring.init(1, Roles::kConsumerWarps);
    work_tiles.init(Roles::kConsumerWarps);
  }
};

template <class T>
JK_DEVICE void produce(const Params& params, Shared<T>& shared) {
  const Problem& problem = params.problem;
  const int key_panels = count_panels(problem.sizes.head_size);
  sm90::Mailbox<WorkTile>::Position work_at;
  sm90::Cursor<1> query_at;
  sm90::Cursor<kStages> stage_at;

  for_each_claim(params.tile_counter, params.scheduler.size(), [&](int work_index) {
    const WorkTile work = WorkTile::of(params, work_index);
    const auto [batch, head, tile] = work.at;
    shared.work_tiles.send(work_at, work);

    // Queries past the length may hold anything: all their scores are hidden.
    sm90::Barrier& filled = shared.query_ring.acquire(query_at);
    query_at.advance();
    filled.arrive_expecting(key_panels * sizeof(Panel<T>));
#pragma unroll 1
    for (int panel = 0; panel < key_panels; ++panel) {
      load_tile(shared.queries[panel], params.query,
                {tile * kSide, head, batch, panel * kPanelColumns}, filled);
    }

    const int key_head = head / problem.sizes.gqa_group_size();
#pragma unroll 1
    for (int step = work.walk.steps.begin; step < work.walk.steps.end; ++step) {
      TileSource source = TileSource::of(problem.key_lengths, work.band.columns, batch, key_head,
                                         work.walk[step].index * kSide);
      const auto stream = [&](const CUtensorMap& map, Range panels) {
#pragma unroll 1
        for (int panel = panels.begin; panel < panels.end; ++panel, stage_at.advance()) {
          Panel<T>& target = shared.stages[stage_at.stage];
          source.origin.column = panel * kPanelColumns;
          load_tile(target, map, source.origin,
                    shared.trimmer.expect(shared.ring.acquire(stage_at), sizeof target,
                                          source.kept_rows, target, target));
        }
      };
      stream(params.key, {0, key_panels});
      stream(params.value, work.value_panels);
    }
  });
  shared.work_tiles.send(work_at, WorkTile{});
}

template <class T>
class Consumer {
 public:
  JK_DEVICE Consumer(const Params& params, Shared<T>& shared, int index)
      : params_(params), problem_(params.problem), shared_(shared), index_(index) {}

  JK_DEVICE void run() {
    for (sm90::Mailbox<WorkTile>::Position at;; shared_.work_tiles.discard(at)) {
      // It stays in shared memory, for want of registers.
      const WorkTile& work = shared_.work_tiles.peek(at);
      if (warp_uniform(work.walk.steps.size()) == 0) return;
      run(work);
    }
  }

 private:
  using Scores = Fragment<kSide>;
  using Out = Fragment<kPanelColumns>[kOutPanels];

  JK_DEVICE void run(const WorkTile& work) {
    const Range steps = {warp_uniform(work.walk.steps.begin), warp_uniform(work.walk.steps.end)};
    const int panels = warp_uniform(work.value_panels.size());
    const Exponents exponents = scoring(work).exponents();
    const Range ready = ready_blocks(work);
    OnlineSoftmax softmax;
    Out out;
    repeat<kOutPanels>([&](int i) { out[i].clear(); });

    shared_.query_ring.wait(query_at_);
#pragma unroll 1
    for (int step = steps.begin; step < steps.end; ++step) {
      const Block block = Block::decode(warp_uniform(work.walk[step].encode()));
      Scores scores;
      find_products(scores);
      if (step + 1 == steps.end) shared_.query_ring.release(query_at_);

      if (!ready.contains(block.index) || block.is_mixed) {
        for_each_patch(work, block, scores, [&](auto patch, auto& part) {
          scoring(work).run(patch, block.is_mixed, part);
        });
      }
      const RowValues correction = softmax.raise_maximum(scores, exponents);
      softmax.shift(scores, exponents);
      softmax.exponentiate(scores);
      if (problem_.dropout.seeds) {
        for_each_patch(work, block, scores,
                       [&](auto patch, auto& part) { drop(problem_, patch, part); });
      }
      add_values(out, panels, correction, scores.pack<T>());
    }
    query_at_.advance();

    const Denominators denominators = softmax.denominators();
    repeat<kOutPanels>([&](int i) {
      if (i >= panels) return;
      run_epilogue<T>(problem_, out[i], denominators, work.at.batch, work.at.head,
                      first_query(work), (work.value_panels.begin + i) * kPanelColumns);
    });
  }

  JK_DEVICE int first_query(const WorkTile& work) const { return work.at.tile * kSide + row_; }

  JK_DEVICE Scoring<T> scoring(const WorkTile& work) const {
    return {problem_, params_.mask_bits, work.band, work.at.batch};
  }

  // Those that scoring() would leave as they are, unless they are mixed.
  JK_DEVICE Range ready_blocks(const WorkTile& work) const {
    const int first = first_query(work);
    const Range full = work.band.full_blocks({first, first + kSlabRows}, kSide);
    const bool is_changed =
        problem_.adds_to_scores() || problem_.softcap || problem_.scale[work.at.batch] < 0;
    return {warp_uniform(full.begin), warp_uniform(is_changed ? 0 : full.end)};
  }

  // The options have no registers for a whole block at once.
  template <class Change>
  JK_DEVICE void for_each_patch(const WorkTile& work, Block block, Scores& scores,
                                Change change) const {
    repeat<kSide / kPatchColumns>([&](int i) {
      const int column = i * kPatchColumns;
      auto part = scores.part<kPatchColumns>(column);
      change(Patch<Rows::kQueries>{work.at.batch, work.at.head, first_query(work),
                                   block.index * kSide + column},
             part);
      scores.set_part(column, part);
    });
  }

  JK_DEVICE void find_products(Scores& products) {
    products.clear();
    reader_.run(count_panels(problem_.sizes.head_size), products, [&](int panel, int stage) {
      sm90::start_accumulating_gemm<kPanelColumns>(
          products, shared_.queries[panel].rows(index_ * sm90::kWarpgroupRows),
          shared_.stages[stage].rows());
    });
  }

  // Each panel's correction hides behind the GEMM of the one before.
  JK_DEVICE void add_values(Out& out, int panels, RowValues correction,
                            PackedFragment<T, kSide> weights) {
    repeat<kOutPanels>([&](int i) {
      if (i > 0 && i >= panels) return;
      out[i].scale_rows(correction);
      reader_.step(i == 0, [&](int stage) {
        sm90::start_accumulating_gemm<kSide>(out[i], weights, shared_.stages[stage].columns());
      });
    });
    reader_.finish(out[0], out[1], out[2], out[3]);
  }

  const Params& params_;
  const Problem& problem_;
  Shared<T>& shared_;
  const int index_, row_ = own_row(index_);
  RingReader<kStages> reader_{shared_.ring};
  sm90::Cursor<1> query_at_;
};

template <class T>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    attend(const __grid_constant__ Params params) {
  Roles::run<Shared<T>>(
      params.problem.has_lengths(), [&](auto& shared) { produce(params, shared); },
      [&](auto& shared, int index) { Consumer<T>(params, shared, index).run(); });
}

}  // namespace

void wide_forward_sm90(const Pass& pass) {
  const auto& [problem, workspace, stream] = pass;
  const Sizes& sizes = problem.sizes;
  const int parts = ceil_div(count_panels(sizes.value_size), kOutPanels);
  const Params params = {
      tensor_map(problem.query, kSide),
      tensor_map(problem.key, kSide),
      tensor_map(problem.value, kSide),
      problem,
      workspace.mask_bits,
      list_blocks(pass, tiling()),
      make_scheduler(problem, tiling(), 2 * (sizes.head_size + sizes.value_size), parts),
      parts,
      workspace.tile_counter};
  clear_tile_counter(pass);
  with_floating_type<2>(problem.type, [&]<class T>() {
    launch(attend<T>, persistent_shape<Shared<T>>(params.scheduler.size()), pass.stream, params);
  });
}

}  // namespace jaxkern::attention
