// What both passes share where all keys of a head fit into one block of scores.
//
// A work tile is then a whole sequence. Its keys and values stay in shared memory while the queries
// of all heads in the GQA group pass by, 64 to each consumer. With 128 keys the two consumers form
// one team. With 64 each is a team of its own, and a work tile has a sequence for each.
#pragma once

#include "attention/arrays.cuh"
#include "attention/options/dropout.cuh"
#include "attention/options/mask.cuh"
#include "attention/short/short.h"
#include "attention/stages.h"
#include "attention/tile_scheduler.h"
#include "attention/tiles_sm90.cuh"
#include "common/divisor.h"
#include "common/online_softmax.cuh"
#include "sm90/roles.cuh"
#include "sm90/wgmma.cuh"

namespace jaxkern::attention::short_keys {

using namespace sm90;
using Warpgroups = Roles<2>;

struct Params {
  CUtensorMap query, key, value, out_grad;
  Problem problem;
  Gradients gradients;
  MaskBits mask_bits;
  WorkQueue queue;
  int work_tiles, gqa_group_size;
  Divisor key_heads;
};

// The producer finds it for a team. One with a negative batch entry ends the kernel.
struct Sequence {
  int batch, key_head;
  Band band;

  // A team that is left over repeats the last sequence, and so writes the same results again.
  template <int kKeys>
  static JK_DEVICE Sequence of(const Params& params, int work_index, int team) {
    const Sizes& sizes = params.problem.sizes;
    const int index =
        min(work_index * count_teams(kKeys) + team, sizes.batch * sizes.key_heads - 1);
    const auto [batch, key_head] = params.key_heads.divide(index);
    return {batch, key_head, Band::of(params.problem, batch)};
  }

  JK_DEVICE int head(const Params& params, int head_in_group) const {
    return key_head * params.gqa_group_size + head_in_group;
  }
};

// Calls step(head in the group, first query). A team takes as many queries at a time as it has
// keys.
template <int kKeys, class Step>
JK_DEVICE void for_each_step(const Params& params, Step step) {
  int head = 0, first_query = 0;
#pragma unroll 1
  do {
    step(head, first_query);
    if ((first_query += kKeys) >= params.problem.sizes.queries) first_query = 0, ++head;
  } while (head < params.gqa_group_size);
}

// The last of the `queries` are the output's gradients, if the pass has any.
template <class T, int kKeyCount, int kStageCount, int kPerQuery>
struct Buffers {
  static constexpr int kKeys = kKeyCount, kStages = kStageCount, kTeams = count_teams(kKeys);
  using Tokens = sm90::Tile<T, kKeys, kHeadSize>;

  Tokens keys[kStages][kTeams], values[kStages][kTeams];
  Tokens queries[kStages][kTeams][kPerQuery];
  Ring<kStages> key_ring, query_ring;
  Mailbox<Sequence> sequences[kTeams];
  Trimmer trimmer;

  JK_DEVICE void init() {
    key_ring.init(kTeams, Warpgroups::kConsumerWarps);
    query_ring.init(kTeams, Warpgroups::kConsumerWarps);
    for (auto& mailbox : sequences) mailbox.init(Warpgroups::kConsumerWarps / kTeams);
  }
};

template <class T, int kKeys, int kStages, int kPerQuery>
JK_DEVICE void produce(const Params& params, Buffers<T, kKeys, kStages, kPerQuery>& shared) {
  const Problem& problem = params.problem;
  Mailbox<Sequence>::Position work_at;
  const auto send = [&](int team, const Sequence& sequence) {
    auto at = work_at;  // The teams' mailboxes advance together.
    shared.sequences[team].send(at, sequence);
  };
  Cursor<kStages> key_at, query_at;
  prefetch_map(params.key), prefetch_map(params.value), prefetch_map(params.query);
  if constexpr (kPerQuery == 2) prefetch_map(params.out_grad);

  for (int index = params.queue.first(); index < params.work_tiles;
       index = params.queue.next(index)) {
    Barrier& keys_filled = shared.key_ring.acquire(key_at);
#pragma unroll 1
    for (int team = 0; team < shared.kTeams; ++team) {
      const auto [batch, key_head, band] = Sequence::of<kKeys>(params, index, team);
      send(team, {batch, key_head, band});
      const auto [origin, kept_rows] =
          TileSource::of(problem.key_lengths, band.columns, batch, key_head, 0);
      auto &keys = shared.keys[key_at.stage][team], &values = shared.values[key_at.stage][team];
      Barrier& arrival =
          shared.trimmer.expect(keys_filled, 2 * sizeof keys, kept_rows, keys, values);
      load_tile(keys, params.key, origin, arrival);
      load_tile(values, params.value, origin, arrival);
    }
    key_at.advance(), work_at.advance();

    for_each_step<kKeys>(params, [&](int head, int first_query) {
      Barrier& filled = shared.query_ring.acquire(query_at);
#pragma unroll 1
      for (int team = 0; team < shared.kTeams; ++team) {
        const Sequence sequence = Sequence::of<kKeys>(params, index, team);
        const auto [origin, kept_rows] =
            TileSource::of(problem.query_lengths, sequence.band.rows, sequence.batch,
                           sequence.head(params, head), first_query);
        auto& tiles = shared.queries[query_at.stage][team];
        Barrier& arrival =
            shared.trimmer.expect(filled, sizeof tiles, kept_rows, tiles[0], tiles[kPerQuery - 1]);
        load_tile(tiles[0], params.query, origin, arrival);
        if constexpr (kPerQuery == 2) load_tile(tiles[1], params.out_grad, origin, arrival);
      }
      query_at.advance();
    });
    // Adjacent tiles share pages of memory, so the next is claimed only once it can be loaded.
    if constexpr (count_teams(kKeys) == 1) shared.key_ring.acquire(key_at);
  }
  repeat<count_teams(kKeys)>([&](int team) { send(team, {.batch = -1}); });
}

// A consumer's team, and where its 64 rows start in the team's tiles.
template <int kKeys>
struct Place {
  int team, row;

  JK_DEVICE explicit Place(int consumer)
      : team(consumer * kWarpgroupRows / kKeys), row(consumer * kWarpgroupRows % kKeys) {}

  JK_DEVICE int warp_row() const { return row + warp_in_group() * kFragmentRows; }
};

// Turns whole rows of products into weights that have yet to be divided by their sums.
template <bool kIsPlain, int kKeys>
JK_DEVICE Denominators weigh(const Params& params, const Band& band, Patch<Rows::kQueries> patch,
                             Fragment<kKeys>& products) {
  const Exponents given = {params.problem.scale[patch.batch]};
  OnlineSoftmax::take_sign(given, products);
  apply_band_mask(band, patch, products, -kInfinity);
  if constexpr (!kIsPlain) {
    apply_sparse_masks(params.problem, params.mask_bits, patch, products, -kInfinity);
  }

  const Exponents exponents = OnlineSoftmax::positive(given);
  OnlineSoftmax softmax;
  softmax.raise_maximum(products, exponents);
  softmax.shift(products, exponents);
  softmax.exponentiate(products);
  return softmax.denominators();
}

template <class Shared, int kResident = 1>
void launch_kernel(void (*kernel)(Params), const Pass& pass, const Gradients& gradients = {}) {
  const auto& [problem, workspace, stream] = pass;
  const int work_tiles = count_work_tiles(problem.sizes);
  const auto map = [](const HeadArray& array) {
    return array.data ? tensor_map(array, Shared::kKeys) : CUtensorMap{};
  };
  // A block that has to wait for a multiprocessor must not own long tiles.
  const WorkQueue queue =
      WorkQueue::start(work_tiles, has_long_tiles(problem.sizes), workspace.tile_counter, stream);
  const unsigned blocks = std::min(work_tiles, kResident * multiprocessor_count());
  launch(kernel, {blocks, Warpgroups::kThreads, sizeof(Shared)}, stream,
         {map(problem.query), map(problem.key), map(problem.value), map(gradients.out), problem,
          gradients, workspace.mask_bits, queue, work_tiles, problem.sizes.gqa_group_size(),
          Divisor(problem.sizes.key_heads)});
}

}  // namespace jaxkern::attention::short_keys
