// Which kernel a norm prefers where several could take it. The borders were measured on an H200.
#pragma once

#include "rowwise/resident_plan.h"
#include "rowwise/rowwise.h"

namespace jaxkern::rowwise {

// The engine's blocks are short, so the hardware evens out their load. That counts most where the
// arithmetic is light beside the traffic.
inline bool prefers_engine(const NormForward& p, Shape shape) {
  if (!is_large(shape) || !shape.is_aligned() || shape.width <= 256) return false;
  const bool is_huge = shape.rows() * shape.width >= 1 << 26;
  return shape.width <= 512 || p.residual || shape.groups > 1 || (is_huge && !p.centers);
}

// Few rows would not repay a block's start.
inline bool is_wide(Shape shape) {
  return shape.width > (shape.is_aligned() ? 8192 : 2560) && shape.rows() * shape.width > 1 << 22;
}

// Whether a resident block would hold just one row, and so wait for each reduction.
inline bool outgrows_resident(Shape shape) {
  return is_large(shape) && shape.is_aligned() &&
         rows_in_largest_block(shape.width, kMostColumns) < 2;
}

inline bool prefers_wide(const NormForward& p, Shape shape) {
  return is_wide(shape) || (outgrows_resident(shape) && !prefers_engine(p, shape));
}

inline bool prefers_resident(const NormForward& p, Shape shape) {
  return !prefers_engine(p, shape) && !outgrows_resident(shape);
}

inline bool prefers_wide(const NormBackward&, Shape shape) {
  if (is_wide(shape)) return true;
  if (!is_large(shape) || !shape.is_aligned() || shape.width <= 1536) return false;
  return resident_fill(shape.width, choose_resident_columns(shape)) < 0.9f;
}

}  // namespace jaxkern::rowwise
