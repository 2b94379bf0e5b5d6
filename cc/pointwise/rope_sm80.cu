// A block copies a run of heads to shared memory, rotates them there, and copies them out. So
// global memory sees only whole aligned vectors, wherever the two features of a pair lie. On the
// way it can unpack a projection into queries, keys and values, or pack their gradients.
#include <algorithm>
#include <climits>
#include <numeric>

#include "common/divisor.h"
#include "common/rotation.cuh"
#include "pointwise/pointwise.h"
#include "sm80/async_copy.cuh"

namespace jaxkern::pointwise {
namespace {

constexpr int kThreads = 128;
constexpr int kTileBytes = 16 << 10, kMaxTileRows = 1024;
// Tiles stay smaller until there are this many.
constexpr int kEnoughTiles = 512;

// Where the rows of a packed projection lie once it is unpacked.
class Packing {
 public:
  Packing() = default;
  Packing(const Unpacked& parts, int head_size)
      : parts_(parts), group_rows_(parts.query_heads + 2 * parts.key_heads), size_(head_size) {}

  explicit operator bool() const { return parts_.query; }

  struct Place {
    int64_t group;
    int row;
  };

  JK_DEVICE Place place_of(int64_t row) const {
    return {row / group_rows_.value(), int(row % group_rows_.value())};
  }

  // `row` may count from the start of any group.
  JK_DEVICE bool is_value(int row) const {
    return group_rows_.divide(row).remainder >= parts_.query_heads + parts_.key_heads;
  }

  // The element that lies `offset` after `origin` in the packed array.
  template <class T>
  JK_DEVICE T* find(Place origin, int offset) const {
    const auto [rows, feature] = size_.divide(offset);
    const auto [groups, row] = group_rows_.divide(origin.row + rows);
    const auto within = [&](void* part, int heads, int head) {
      return static_cast<T*>(part) + ((origin.group + groups) * heads + head) * size_.value();
    };
    const auto& [queries, keys, query, key, value] = parts_;
    if (row < queries) return within(query, queries, row) + feature;
    if (row < queries + keys) return within(key, keys, row - queries) + feature;
    return within(value, keys, row - queries - keys) + feature;
  }

 private:
  Unpacked parts_ = {};
  Divisor group_rows_, size_;
};

// A row is one head of one token.
struct Params {
  Rope rope;
  Packing packing;
  int tile_rows;
  int runs;  // The threads of one pair share a tile's rows in this many runs.
};

// One for each of a token's positions.
struct Token {
  double position;
  int64_t frequencies_origin;
};

JK_DEVICE Token read_token(const Rope& rope, int64_t token, int axis) {
  const int64_t index = rope.position_of_token(token) + axis;
  double position;
  if (rope.positions.type == ElementType::kInt32) {
    // Wider integers that did not fit have stopped at these two.
    const int whole = static_cast<const int*>(rope.positions.data)[index];
    position = whole == INT_MIN || whole == INT_MAX ? double(NAN) : whole;
  } else {
    position = load_wide<double>(rope.positions, index);
  }
  return {rope.is_inverse ? -position : position, int64_t(rope.frequencies_of_token(token))};
}

// Rotates one pair in each of `rows`, with one angle for all the heads of a token. The tile starts
// at `first_head` of `tokens[0]`.
template <bool kIsPacked, class T>
JK_DEVICE void rotate_pair(const Params& params, T* tile, const Token* tokens, int first_head,
                           int pair, Range rows) {
  const Rope& rope = params.rope;
  const Rotation& rotation = rope.rotation;
  const int distance = rotation.second_feature(0);
  T* at = tile + rows.begin * rope.head_size + rope.rotary_start + rotation.first_feature(pair);
  if (rope.pair_axes) tokens += std::clamp(__ldg(rope.pair_axes + pair), 0, rope.position_axes - 1);
  double frequency = frequency_of(rotation, pair);
  int64_t origin = 0;
  JK_NO_UNROLL
  for (int row = rows.begin, token = (first_head + row) / rope.heads; row < rows.end; ++token) {
    const Token& own = tokens[token * rope.position_axes];
    if (own.frequencies_origin != origin) {  // Only under vmap.
      origin = own.frequencies_origin;
      frequency = load_wide<double>(rotation.frequencies, origin + pair);
    }
    const Angle angle = Angle::by(own.position, frequency);
    const int end = min(rows.end, (token + 1) * rope.heads - first_head);
#pragma unroll 4
    for (; row < end; ++row, at += rope.head_size) {
      if (kIsPacked && params.packing.is_value(first_head + row)) continue;
      const float2 rotated = angle(at[0], at[distance]);
      const float values[] = {rotated.x, rotated.y};
      const auto stored = Stored<T, 2>::from(values);
      stored.store_part(at, {0, 1});
      stored.store_part(at + distance - 1, {1, 2});
    }
  }
}

template <class T, bool kIsPacked>
__global__ void __launch_bounds__(kThreads) rotate_heads(const __grid_constant__ Params params) {
  constexpr int kLength = 16 / sizeof(T);
  extern __shared__ uint4 shared[];
  const Rope& rope = params.rope;
  T* tile = reinterpret_cast<T*>(shared);
  Token* tokens = reinterpret_cast<Token*>(tile + params.tile_rows * rope.head_size);

  const int64_t first_row = int64_t{blockIdx.x} * params.tile_rows;
  const int rows = min(rope.tokens * rope.heads - first_row, int64_t{params.tile_rows});
  const int size = rows * rope.head_size;
  // Calls the copies with an element of the tile and its place in `array`, or in the three parts.
  const auto copy = [&](void* array, auto copy_vector, auto copy_element) {
    const auto sweep = [&](int in_vectors, auto find) {
      int i = threadIdx.x * kLength;
      for (; i < in_vectors; i += kThreads * kLength) copy_vector(tile + i, find(i));
      JK_NO_UNROLL
      for (i = in_vectors + threadIdx.x; i < size; i += kThreads) copy_element(tile + i, find(i));
    };
    if (kIsPacked && !array) {
      // A vector must not straddle two parts.
      const Packing::Place origin = params.packing.place_of(first_row);
      return sweep(rope.head_size % kLength ? 0 : size,
                   [&](int i) { return params.packing.find<T>(origin, i); });
    }
    T* first = static_cast<T*>(array) + first_row * rope.head_size;
    sweep(size - size % kLength, [=](int i) { return first + i; });
  };

  copy(
      rope.x.data, [](T* own, const T* given) { sm80::copy_async<16>(own, given); },
      [](T* own, const T* given) { *own = *given; });
  const int64_t first_token = first_row / rope.heads;
  const int first_head = first_row - first_token * rope.heads;
  const int token_count = ceil_div(first_head + rows, rope.heads);
  JK_NO_UNROLL
  for (int i = threadIdx.x; i < token_count * rope.position_axes; i += kThreads) {
    tokens[i] = read_token(rope, first_token + i / rope.position_axes, i % rope.position_axes);
  }
  sm80::wait_for_copies();
  __syncthreads();

  const int pairs = rope.rotation.pairs, run = ceil_div(rows, params.runs);
  JK_NO_UNROLL
  for (int job = threadIdx.x; job < params.runs * pairs; job += kThreads) {
    const int begin = job / pairs * run;
    rotate_pair<kIsPacked>(params, tile, tokens, first_head, job % pairs,
                           {begin, min(begin + run, rows)});
  }
  __syncthreads();

  copy(
      rope.out,
      [](const T* own, T* out) { Stored<T, kLength>::load_shared(own).store_global(out); },
      [](const T* own, T* out) { *out = *own; });
}

void launch_tiles(const Rope& rope, const Packing& packing, cudaStream_t stream) {
  const int64_t rows = rope.tokens * rope.heads;
  const int row_bytes = rope.head_size * size_of(rope.x.type);
  // So many rows that every tile starts at a whole vector.
  const int unit = 16 / std::gcd(row_bytes, 16);
  const int wanted = std::min<int64_t>(
      {kTileBytes / row_bytes, kMaxTileRows / rope.position_axes, rows / kEnoughTiles});
  const int tile_rows = std::max(wanted / unit, 1) * unit;
  const int tokens = (ceil_div(tile_rows, rope.heads) + 1) * rope.position_axes;
  const LaunchShape shape = {unsigned(ceil_div(rows, tile_rows)), kThreads,
                             unsigned(tile_rows * row_bytes + tokens * sizeof(Token))};
  const Params params = {rope, packing, tile_rows,
                         std::max(kThreads / std::max(rope.rotation.pairs, 1), 1)};
  with_floating_type<4>(rope.x.type, [&]<class T>() {
    jaxkern::launch(packing ? rotate_heads<T, true> : rotate_heads<T, false>, shape, stream,
                    params);
  });
}

}  // namespace

void launch(const Rope& rope, cudaStream_t stream) { launch_tiles(rope, {}, stream); }

void launch(const Rope& rope, const Unpacked& parts, cudaStream_t stream) {
  launch_tiles(rope, {parts, rope.head_size}, stream);
}

}  // namespace jaxkern::pointwise
