// The passes that let masks and segments cost only what they leave visible: one turns a mask into
// bits, and one lists the blocks that each tile of a kernel has to visit.
#include <climits>
#include <stdexcept>

#include "attention/options/block_mask.cuh"
#include "attention/stages.h"
#include "common/warp.cuh"

namespace jaxkern::attention {
namespace {

inline constexpr int kPackWarps = 8;
inline constexpr int kSquaresPerWarp = 8;

struct PackParams {
  Matrices mask;
  MaskBits bits;
};

// The 16 booleans from a multiple of 16 on, as bits. Those past the mask's end are zero.
JK_DEVICE uint32_t read_bits(const uint8_t* mask, int64_t index, int64_t size) {
  if (index + 16 <= size) {
    const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(mask + index));
    const auto gather = [](uint32_t four) { return (four & 0x01010101u) * 0x10204080u >> 28; };
    return gather(bytes.x) | gather(bytes.y) << 4 | gather(bytes.z) << 8 | gather(bytes.w) << 12;
  }
  uint32_t bits = 0;
  for (int i = 0; index + i < size; ++i) bits |= (mask[index + i] & 1) << i;
  return bits;
}

// A warp takes a strip of squares, and a lane one row of every other square.
__global__ void __launch_bounds__(kPackWarps* kWarpSize)
    pack(const __grid_constant__ PackParams params) {
  const auto& [mask, bits] = params;
  const uint32_t strips = ceil_div(bits.key_slabs, kSquaresPerWarp);
  const uint32_t warp = blockIdx.x * kPackWarps + warp_index();
  const int matrix = warp / strips / bits.query_slabs;
  if (matrix >= mask.count) return;
  const int query = warp / strips % bits.query_slabs * kSlabRows + lane_index() % kSlabRows;
  const int first_slab = warp % strips * kSquaresPerWarp + lane_index() / kSlabRows;

  const auto* bytes = static_cast<const uint8_t*>(mask.data);
  const int64_t size = int64_t{mask.count} * mask.rows * mask.columns;
  const int64_t row = (int64_t{matrix} * mask.rows + min(query, mask.rows - 1)) * mask.columns;
  uint32_t words[kSquaresPerWarp / 2];
#pragma unroll
  for (int i = 0; i < kSquaresPerWarp / 2; ++i) {
    // What lies past a row's end is outside every band.
    const int64_t start = row + min(first_slab + 2 * i, bits.key_slabs - 1) * kSlabRows;
    const int skipped = start % 16;
    words[i] = read_bits(bytes, start - skipped, size);
    if (skipped)
      words[i] = (words[i] | read_bits(bytes, start - skipped + 16, size) << 16) >> skipped;
  }
#pragma unroll
  for (int i = 0; i < kSquaresPerWarp / 2; ++i) {
    if (const int slab = first_slab + 2 * i; slab < bits.key_slabs) {
      const uint16_t word = mask.columns == 1 ? -(words[i] & 1) : words[i];
      bits.square(matrix, query, slab * kSlabRows)[query % kSlabRows] = word;
    }
  }
}

JK_DEVICE Coverage mask_coverage(const BlockMask& blocks, const MaskBits& packed, int matrix,
                                 Range queries, Range keys) {
  // A lane reads half a square at a time.
  const uint32_t across = keys.size() / kSlabRows * 2, halves = queries.size() / kSlabRows * across;
  uint32_t any = 0, all = ~0u;
#pragma unroll 4
  for (uint32_t half = lane_index(); half < halves; half += kWarpSize) {
    const int query = queries.begin + half / across * kSlabRows;
    const int key = keys.begin + half % across / 2 * kSlabRows;
    const uint4 words = blocks
                            ? MaskBlock(blocks, matrix, query, key).load<uint4>(half % 2)
                            : reinterpret_cast<uint4*>(packed.square(matrix, query, key))[half % 2];
    any |= words.x | words.y | words.z | words.w;
    all &= words.x & words.y & words.z & words.w;
  }
  return !__any_sync(kAllLanes, any) ? kNone : __all_sync(kAllLanes, all == ~0u) ? kAll : kSome;
}

struct IdSpan {
  int least, greatest;
};

JK_DEVICE IdSpan id_span(const int* segments, int batch, int length, Range tokens) {
  const int* ids = segments + int64_t{batch} * length;
  IdSpan span = {INT_MAX, INT_MIN};
#pragma unroll 4
  for (int i = tokens.begin + lane_index(); i < min(tokens.end, length); i += kWarpSize) {
    span = {min(span.least, ids[i]), max(span.greatest, ids[i])};
  }
  return {__reduce_min_sync(kAllLanes, span.least), __reduce_max_sync(kAllLanes, span.greatest)};
}

JK_DEVICE Coverage segment_coverage(const Problem& problem, int batch, Range queries, Range keys) {
  const IdSpan a = id_span(problem.query_segments, batch, problem.sizes.queries, queries);
  const IdSpan b = id_span(problem.key_segments, batch, problem.sizes.keys, keys);
  if (a.greatest < b.least || b.greatest < a.least) return kNone;
  return min(a.least, b.least) == max(a.greatest, b.greatest) ? kAll : kSome;
}

struct ListParams {
  Problem problem;
  MaskBits bits;
  Tiling tiling;
  BlockLists lists;
  bool closes_gaps;
};

JK_DEVICE Coverage coverage(const ListParams& params, int batch, int head, int tile, int block) {
  const auto& [problem, bits, tiling, lists, closes_gaps] = params;
  const Range rows = tiling.rows_of(tile);
  const Range columns = {block * tiling.block_columns, (block + 1) * tiling.block_columns};
  const bool is_transposed = tiling.rows == Rows::kKeys;
  const Range queries = is_transposed ? columns : rows, keys = is_transposed ? rows : columns;

  const Coverage by_segments =
      problem.query_segments ? segment_coverage(problem, batch, queries, keys) : kAll;
  if (!problem.mask || by_segments == kNone) return by_segments;

  // A tile of keys has one list for all heads of its group.
  const int heads =
      is_transposed && problem.mask.varies_by_head ? problem.sizes.gqa_group_size() : 1;
  Coverage by_mask;
  for (int i = 0; i < heads; ++i) {
    const int matrix = problem.mask.of_sequence(problem.sequence(batch, head * heads + i));
    const Coverage own = mask_coverage(problem.block_mask, bits, matrix, queries, keys);
    by_mask = i == 0 || own == by_mask ? own : kSome;
  }
  return Coverage(min(by_segments, by_mask));
}

// A thread block takes a tile. Its warps judge the blocks, and one then closes up the gaps.
__global__ void __launch_bounds__(kWarpSize* kWarpSize)
    list(const __grid_constant__ ListParams params) {
  const auto& [problem, bits, tiling, lists, closes_gaps] = params;
  const int tile = blockIdx.x % lists.tiles, sequence = blockIdx.x / lists.tiles;
  const int batch = sequence / lists.heads, head = sequence % lists.heads;
  const Range blocks =
      Band::of(problem, batch, tiling.rows).blocks(tiling.rows_of(tile), tiling.block_columns);
  int* const count = lists.of(batch, head, tile);
  int* const entries = count + 1;

  for (int i = warp_index(); i < blocks.size(); i += blockDim.x / kWarpSize) {
    const Coverage found = coverage(params, batch, head, tile, blocks.begin + i);
    if (lane_index() == 0) entries[i] = found;
  }
  __syncthreads();
  if (!closes_gaps || warp_index() != 0) return;

  int kept = 0;
  for (int first = 0; first < blocks.size(); first += kWarpSize) {
    const int i = first + lane_index();
    const int found = i < blocks.size() ? entries[i] : kNone;
    const uint32_t visible = __ballot_sync(kAllLanes, found != kNone);
    const int place = kept + __popc(visible & (1u << lane_index()) - 1);
    if (found != kNone) entries[place] = Block{blocks.begin + i, found == kSome}.encode();
    kept += __popc(visible);
  }
  if (lane_index() == 0) {
    if (kept == 0) entries[kept++] = Block{blocks.begin, true}.encode();
    *count = kept;
  }
}

BlockLists judge_blocks(const Pass& pass, Tiling tiling, bool closes_gaps) {
  const auto& [problem, workspace, stream] = pass;
  if (!problem.is_sparse()) return {};
  const BlockLists lists = tiling.lists(problem.sizes, problem.mask, workspace.list_memory);
  const unsigned tiles = problem.sizes.batch * lists.heads * lists.tiles;
  if (size_t{tiles} * lists.capacity > workspace.list_entries) {
    throw std::logic_error("the workspace has no room for this kernel's lists of blocks");
  }
  const unsigned warps = std::min(tiling.blocks(problem.sizes), kWarpSize);
  launch(list, {tiles, warps * kWarpSize}, stream,
         {problem, workspace.mask_bits, tiling, lists, closes_gaps});
  return lists;
}

}  // namespace

void pack_mask(const Pass& pass) {
  const Matrices& mask = pass.problem.mask;
  if (!mask || pass.problem.block_mask) return;
  const MaskBits& bits = pass.workspace.mask_bits;
  const int64_t warps =
      int64_t{mask.count} * bits.query_slabs * ceil_div(bits.key_slabs, kSquaresPerWarp);
  launch(pack, {unsigned(ceil_div(warps, kPackWarps)), kPackWarps * kWarpSize}, pass.stream,
         {mask, bits});
}

BlockLists list_blocks(const Pass& pass, Tiling tiling) {
  return judge_blocks(pass, tiling, /*closes_gaps=*/true);
}

BlockMap map_blocks(const Pass& pass, Tiling tiling) {
  return {judge_blocks(pass, tiling, /*closes_gaps=*/false)};
}

}  // namespace jaxkern::attention
