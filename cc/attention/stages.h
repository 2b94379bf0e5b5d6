// The launchers of single kernels, which passes.cc strings together.
#pragma once

#include "attention/workspace.h"

namespace jaxkern::attention {

struct Pass {
  const Problem& problem;
  const Workspace& workspace;
  cudaStream_t stream;
};

void pack_mask(const Pass& pass);

// Fills the lists for a kernel that is about to run. Without mask and segments there are none.
BlockLists list_blocks(const Pass& pass, Tiling tiling);
BlockMap map_blocks(const Pass& pass, Tiling tiling);

void forward_sm90(const Pass& pass);
void join_splits_sm90(const Pass& pass, const KeySplit& split);
void forward_sm80(const Pass& pass);

// Writes the statistics and the sinks' gradient, and clears the sums and the ticket counter.
void prepare_backward(const Pass& pass, const Gradients& gradients);

// The gradients of keys and values, and the query sums if the workspace has them.
void backward_sm90(const Pass& pass, const Gradients& gradients);
void convert_sums(const Pass& pass, const Gradients& gradients);

// These sum in a fixed order.
void query_grad_sm90(const Pass& pass, const Gradients& gradients);
void query_grad_sm80(const Pass& pass, const Gradients& gradients);
void key_grads_sm80(const Pass& pass, const Gradients& gradients);
void bias_grad_sm90(const Pass& pass, const Gradients& gradients);
void bias_grad_sm80(const Pass& pass, const Gradients& gradients);
void slopes_grad_sm80(const Pass& pass, const Gradients& gradients);

}  // namespace jaxkern::attention
