// A norm's forward pass over no more rows than the GPU has multiprocessors, as in decoding.
#pragma once

#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {

bool are_few_norms(const NormForward& params, Shape shape);
void launch_few_norms(const NormForward& params, Shape shape, cudaStream_t stream);

}  // namespace jaxkern::rowwise
