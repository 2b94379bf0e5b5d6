// The GEMMs are bound by memory, so blocks are small and several share a multiprocessor: while
// one multiplies or writes, the loads of the others are in flight.
#include <algorithm>
#include <climits>

#include "interleaved/gemm.h"
#include "interleaved/transfer.cuh"
#include "sm80/mma.cuh"
#include "sm80/pipeline.cuh"

namespace jaxkern::interleaved {
namespace {

constexpr int kTileRows = 128;
constexpr int kTileColumns = 64;
constexpr int kStages = 2;
// Longer strips load less, but leave more time between the writes to one row of the result.
constexpr int kMaxStripTiles = 4;
constexpr int kResidentThreads = 512;

// The Fragments of a warp. float32 operands leave registers for only one.
template <class T>
constexpr int kSlabs = sizeof(T) == 2 ? 2 : 1;
template <class T>
constexpr int kWarps = kTileRows / (kSlabs<T> * kFragmentRows);
template <class T>
constexpr int kThreads = kWarps<T> * kWarpSize;
template <class T>
using Sums = Fragment<kTileColumns>[kSlabs<T>];

// One step along K.
template <class T>
constexpr int kChunk = kPanelRowBytes / sizeof(T);

// Splits a GEMM into strips, one for each block: adjacent tiles in one band of rows.
struct Plan {
  Gemm gemm;
  int chunks;
  int strip_columns;
  int strips_per_band;
  int strips;
};

template <class T>
Plan make_plan(const Gemm& gemm) {
  const int chunks = ceil_div(gemm.depth, kChunk<T>);
  // Tiles share a block only if it can keep their left operand. Else they share that in L2.
  const int strip_columns = (chunks <= kStages ? kMaxStripTiles : 1) * kTileColumns;
  const int per_band = ceil_div(gemm.columns, strip_columns);
  return {gemm, chunks, strip_columns, per_band, per_band * ceil_div(gemm.rows, kTileRows)};
}

struct Params {
  Plan plans[kMaxGemms];
  int64_t first_entry;
  int64_t inner;
  unsigned blocks_per_entry;
};

// A tile of one operand, which spans kExtent rows or columns of the result.
template <class T, int kExtent, bool kRowsAreK>
struct Operand {
  std::conditional_t<kRowsAreK, Tile<T, kChunk<T>, kExtent>, Tile<T, kExtent, kChunk<T>>> tile;

  // Takes the part from (first, first_k) on of a matrix of `extent` by `depth`.
  JK_DEVICE void load(T* matrix, int64_t row_stride, int first, int extent, int first_k,
                      int depth) {
    if constexpr (kRowsAreK) {
      load_tile<kThreads<T>>(tile, {matrix + first_k * row_stride + first, row_stride,
                                    depth - first_k, extent - first});
    } else {
      load_tile<kThreads<T>>(tile, {matrix + first * row_stride + first_k, row_stride,
                                    extent - first, depth - first_k});
    }
  }
};

template <class T, Transposed kTransposed>
struct Shared {
  Operand<T, kTileRows, kTransposed == Transposed::kLeft> left[kStages];
  Operand<T, kTileColumns, kTransposed != Transposed::kRight> right[kStages];
  Outbox<T> outboxes[kWarps<T>];
};

template <class Math, Transposed kTransposed, class Left, class Right>
JK_DEVICE void add_chunk(Sums<typename Math::Element>& sums, const Left& left, int first_row,
                         const Right& right) {
  if constexpr (kTransposed == Transposed::kRight) {
    sm80::gemm_nt(Math(), sums, left, first_row, right);
  } else {
    const auto left_of = [&](int slab, int k) {
      return sm80::left_words<kTransposed == Transposed::kLeft>(
          left, first_row + slab * kFragmentRows, k);
    };
    sm80::gemm_nn(Math(), sums, left_of, right);
  }
}

// Writes a warp's sums, which start at (first_row, first_column), and zeros to the other parts.
template <class T>
JK_DEVICE void write_sums(const Sums<T>& sums, Outbox<T>& outbox, const Gemm& gemm, T* result,
                          int first_row, int first_column) {
  const int64_t stride = gemm.result.row_stride;
  repeat<kSlabs<T>>([&](int slab) {
    repeat<kTileColumns / Outbox<T>::kColumns>([&](int panel) {
      const int offset = panel * Outbox<T>::kColumns;
      const int row = first_row + slab * kFragmentRows, column = first_column + offset;
      if (row >= gemm.rows || column >= gemm.columns) return;
      outbox.fill(sums[slab], offset, gemm.scale);
#pragma unroll 1
      for (int part = gemm.parts.begin; part < gemm.parts.end; ++part) {
        T* origin = result + row * stride + int64_t{part} * gemm.columns + column;
        outbox.send({origin, stride, gemm.rows - row, gemm.columns - column}, part != 0);
      }
    });
  });
}

// Counts through the chunks of each tile of a strip.
struct Step {
  int column;
  int chunk = 0;

  JK_DEVICE void advance(int chunks) {
    if (++chunk == chunks) chunk = 0, column += kTileColumns;
  }
};

template <class Math, Transposed kTransposed>
JK_DEVICE void multiply_strip(const Plan& plan, int64_t outer, int64_t inner, unsigned strip) {
  using T = typename Math::Element;
  auto& shared = sm80::dynamic_shared<Shared<T, kTransposed>>();
  const Gemm& gemm = plan.gemm;
  const auto matrix = [&](const Matrices& all) {
    return static_cast<T*>(all.data) + outer * all.outer_stride + inner * all.inner_stride;
  };
  T *const left = matrix(gemm.left), *const right = matrix(gemm.right);
  T* const result = matrix(gemm.result);

  const int warp = warp_index(), chunks = plan.chunks;
  const int warp_row = warp * kSlabs<T> * kFragmentRows;
  const int first_row = strip / plan.strips_per_band * kTileRows;
  const int first_column = strip % plan.strips_per_band * plan.strip_columns;
  const int end_column = min(first_column + plan.strip_columns, gemm.columns);
  // Band i takes square j of its left operand at time i + j. So W @ B and W.T @ A, side by side,
  // want each square of W at the same time, and one of them finds it in L2.
  const int delay = first_row / kChunk<T> % chunks;
  const auto left_stage = [&](Step step, int stage) {
    return chunks <= kStages ? step.chunk : stage;
  };

  Sums<T> sums;
  repeat<kSlabs<T>>([&](int slab) { sums[slab].clear(); });
  Step loading = {first_column}, summing = {first_column};
  // The first kStages rounds only load. Each later one sums a stage, and then fills it again.
#pragma unroll 1
  for (unsigned round = 0; summing.column < end_column; ++round) {
    const int stage = round % kStages;
    if (round >= kStages) {
      sm80::wait_for_groups<kStages - 1>();
      __syncthreads();
      add_chunk<Math, kTransposed>(sums, shared.left[left_stage(summing, stage)].tile, warp_row,
                                   shared.right[stage].tile);
      __syncthreads();
    }
    if (loading.column < end_column) {
      const int k = (loading.chunk - delay + (loading.chunk < delay ? chunks : 0)) * kChunk<T>;
      if (loading.column == first_column) {
        shared.left[left_stage(loading, stage)].load(left, gemm.left.row_stride, first_row,
                                                     gemm.rows, k, gemm.depth);
      }
      shared.right[stage].load(right, gemm.right.row_stride, loading.column, gemm.columns, k,
                               gemm.depth);
      loading.advance(chunks);
    }
    sm80::commit_copies();
    if (round < kStages) continue;
    if (summing.chunk == chunks - 1) {
      write_sums(sums, shared.outboxes[warp], gemm, result, first_row + warp_row, summing.column);
      repeat<kSlabs<T>>([&](int slab) { sums[slab].clear(); });
    }
    summing.advance(chunks);
  }
}

// 3xTF32 GEMMs are bound by arithmetic, and need the registers more than the loads in flight.
template <class Math, class T = typename Math::Element>
constexpr int kResidentBlocks =
    std::is_same_v<Math, sm80::SplitTf32> ? 1 : kResidentThreads / kThreads<T>;

template <class Math>
__global__ void __launch_bounds__(kThreads<typename Math::Element>, kResidentBlocks<Math>)
    multiply(const __grid_constant__ Params params) {
  const int64_t entry = params.first_entry + blockIdx.x / params.blocks_per_entry;
  const int64_t outer = entry / params.inner, inner = entry % params.inner;
  const unsigned block = blockIdx.x % params.blocks_per_entry;
  const bool is_second = block >= params.plans[0].strips;
  const Plan& plan = params.plans[is_second];
  const unsigned strip = block - (is_second ? params.plans[0].strips : 0);
  switch (plan.gemm.transposed) {
    case Transposed::kNeither:
      return multiply_strip<Math, Transposed::kNeither>(plan, outer, inner, strip);
    case Transposed::kLeft:
      return multiply_strip<Math, Transposed::kLeft>(plan, outer, inner, strip);
    case Transposed::kRight:
      return multiply_strip<Math, Transposed::kRight>(plan, outer, inner, strip);
  }
}

template <class Math>
void launch_with(const Batch& batch, std::span<const Gemm> gemms, cudaStream_t stream) {
  using T = typename Math::Element;
  constexpr unsigned kSharedBytes = sizeof(Shared<T, Transposed::kNeither>);
  static_assert(kSharedBytes == sizeof(Shared<T, Transposed::kLeft>) &&
                kSharedBytes == sizeof(Shared<T, Transposed::kRight>));
  Params params = {.inner = batch.inner};
  for (size_t i = 0; i < gemms.size(); ++i) {
    params.plans[i] = make_plan<T>(gemms[i]);
    params.blocks_per_entry += params.plans[i].strips;
  }
  const int64_t entries = batch.outer * batch.inner, per_grid = INT_MAX / params.blocks_per_entry;
  for (; params.first_entry < entries; params.first_entry += per_grid) {
    const unsigned count = std::min(per_grid, entries - params.first_entry);
    launch(multiply<Math>, {count * params.blocks_per_entry, kThreads<T>, kSharedBytes}, stream,
           params);
  }
}

}  // namespace

void launch_gemms(const Batch& batch, std::span<const Gemm> gemms, cudaStream_t stream) {
  if (gemms.empty()) return;
  sm80::with_math(batch.type, batch.highest_precision,
                  [&]<class Math>() { launch_with<Math>(batch, gemms, stream); });
}

}  // namespace jaxkern::interleaved
