// What a handler knows of attention: plain parameter structs, and launchers that take them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/element.h"
#include "common/runtime.h"

namespace jaxkern::attention {

struct Sizes {
  int batch;
  int queries;
  int keys;
  int heads;
  int key_heads;
  int head_size;   // Of queries and keys: a multiple of 8 up to kMaxHeadSize.
  int value_size;  // Of values and the output: likewise.

  JK_HOST_DEVICE int group_size() const { return heads / key_heads; }
  int widest_head() const { return head_size > value_size ? head_size : value_size; }
};

inline constexpr int kMaxHeadSize = 256;
inline constexpr int kMaxLength = 1 << 29;  // An int then holds a position plus an offset.
inline constexpr int kMaxTiles = 1 << 27;

// Throws std::invalid_argument for sizes that the kernels do not cover.
Sizes checked_sizes(int64_t batch, int64_t queries, int64_t keys, int64_t heads, int64_t key_heads,
                    int64_t head_size, int64_t value_size);

// [batch, token, head, feature] with adjacent features. Strides count elements, in multiples of 8.
struct HeadArray {
  void* data;
  int64_t batch_stride;
  int64_t token_stride;
  int64_t head_stride;
};

// A number that is either known when the program is compiled or read from [batch] on the device.
template <class Number>
struct PerBatch {
  Number constant;
  const Number* array;

  JK_HOST_DEVICE Number operator[](int batch) const { return array ? array[batch] : constant; }
};

// What both passes are given. `out` and `residual` are the forward pass's results.
struct Problem {
  ElementType type;
  Sizes sizes;
  HeadArray query, key, value, out;
  float* residual;  // [batch, query, head]
  PerBatch<float> scale;
  PerBatch<int> query_offset;
  bool is_causal;

  // The index into any array that is shaped like `residual`.
  JK_HOST_DEVICE int64_t row_index(int batch, int query, int head) const {
    return (int64_t{batch} * sizes.queries + query) * sizes.heads + head;
  }
};

struct Gradients {
  HeadArray out;          // Given.
  const float* residual;  // Given, or null for zeros.
  HeadArray query, key, value;
  float* scale;  // Each row's share, shaped like the residual. Null if not wanted.
};

// Workspaces need no initial contents.
size_t forward_workspace_bytes();
size_t backward_workspace_bytes(const Sizes& sizes);

void launch_forward(const Problem& problem, void* workspace, cudaStream_t stream);
void launch_backward(const Problem& problem, const Gradients& gradients, void* workspace,
                     cudaStream_t stream);

}  // namespace jaxkern::attention
