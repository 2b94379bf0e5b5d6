#include "attention/workspace.h"

namespace jaxkern::attention {
namespace {

// More than one split costs a pass through float32 sums, so only when the tiles alone are too few
// to load the GPU evenly.
int count_splits(const Sizes& sizes) {
  const Tiling tiling = hopper_backward_shape(sizes.widest_head()).tiling();
  const int64_t tiles = int64_t{sizes.batch} * sizes.key_heads * tiling.tiles(sizes);
  const int64_t steps = int64_t{sizes.gqa_group_size()} * tiling.blocks(sizes);
  const int64_t to_fill = std::min(kPlannedMultiprocessors / tiles, steps / 4);
  const int64_t to_even_out = std::min(3 * kPlannedMultiprocessors / tiles, steps / 32);
  return std::max({to_fill, to_even_out, int64_t{1}});
}

// A pass's kernels use the lists one after another. No tile is smaller than the portable ones, or
// for wide heads than that of a bias's gradient.
size_t count_list_entries(const Footprint& footprint) {
  const Sizes& sizes = footprint.sizes;
  const auto entries = [&](Tiling tiling) {
    const BlockLists lists = tiling.lists(sizes, footprint.mask, nullptr);
    return size_t(sizes.batch) * lists.heads * lists.tiles * lists.capacity;
  };
  if (sizes.is_wide()) {
    return entries({Rows::kQueries, PartialSums::kTileRows, PartialSums::kTileColumns});
  }
  const int bytes = footprint.element_bytes, size = padded_head_size(sizes.widest_head());
  if (!footprint.is_backward) return entries(portable_forward_shape(bytes, size).tiling());
  return std::max(entries(portable_backward_shape(Rows::kQueries, bytes, size).tiling()),
                  entries(portable_backward_shape(Rows::kKeys, bytes, size).tiling()));
}

}  // namespace

Workspace::Workspace(const Footprint& footprint, bool on_hopper, void* memory) {
  const Sizes& sizes = footprint.sizes;
  const auto take = [&]<class Item>(Item*& pointer, size_t count) {
    pointer = reinterpret_cast<Item*>(reinterpret_cast<uintptr_t>(memory) + bytes);
    bytes += round_up(count * sizeof(Item), 256);
  };
  const auto take_sums = [&](Sums& sums, size_t sequences, int rows) {
    const int size = sizes.widest_head();
    const int columns =
        sizes.is_wide() ? round_up(size, wide::kSide) : hopper_backward_shape(size).columns;
    sums = {nullptr, ceil_div(rows, kSlabRows), columns, /*is_planar=*/!on_hopper};
    take(sums.data, sequences * sums.slabs * sums.columns * (kSlabRows / 4));
  };
  const size_t sequences = size_t(sizes.batch) * sizes.heads;

  take(tile_counter, 2);
  statistics.has_shifts = tile_counter + 1;
  if (const Matrices& mask = footprint.mask; mask.count) {
    mask_bits = {nullptr, ceil_div(mask.rows, kSlabRows), ceil_div(mask.columns, kSlabRows)};
    take(mask_bits.words,
         size_t(mask.count) * mask_bits.query_slabs * mask_bits.key_slabs * kSlabRows);
  }
  if (footprint.mask.count || footprint.has_segments) {
    take(list_memory, list_entries = count_list_entries(footprint));
  }
  if (!footprint.is_backward && sizes.is_wide()) {
    take(strip, wide::Strips(sizes).tiles_each() * wide::kTileScores * sizeof(float));
    return;
  }
  if (!footprint.is_backward) {
    if (footprint.element_bytes == 2) split_kv = SplitKv::largest(sizes);
    if (split_kv.count > 1) take(split_kv.partials, split_kv.index(sequences, 0, 0));
    return;
  }

  statistics.slabs = round_up(sizes.queries, Statistics::kLargestTile) / kSlabRows;
  take(statistics.data, sequences * statistics.slabs);
  if (footprint.corrects_query_grad) {
    excess.slabs = statistics.slabs;
    take(excess.data, sequences * excess.slabs);
  }
  if (sizes.is_wide()) {
    const wide::Strips strips(sizes);
    take(strip, strips.tiles_each() * wide::kTileScores * 2 * footprint.element_bytes);
    if (footprint.corrects_query_grad) take(strip_excess, strips.tiles_each() * wide::kTilePatches);
    take_sums(query_sums, sequences, sizes.queries);
    if (strips.divide_groups())
      take_sums(key_sums, 1, sizes.keys), take_sums(value_sums, 1, sizes.keys);
    return;
  }

  const bool has_single_pass =
      on_hopper || (footprint.element_bytes == 2 && sizes.widest_head() <= 128);
  if (!has_single_pass || footprint.reproducible) return;

  take_sums(query_sums, sequences, sizes.queries);
  if ((query_splits = count_splits(sizes)) > 1) {
    const size_t unsplit_bytes = bytes;
    take_sums(key_sums, sizes.batch * sizes.key_heads, sizes.keys);
    take_sums(value_sums, sizes.batch * sizes.key_heads, sizes.keys);
    key_value_sums_bytes = bytes - unsplit_bytes;
  }
}

size_t workspace_bytes(const Footprint& footprint) {
  return Workspace(footprint, /*on_hopper=*/footprint.element_bytes == 2, nullptr).bytes;
}

}  // namespace jaxkern::attention
