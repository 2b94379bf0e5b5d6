// Which keys a query sees. Both passes take their tile ranges and their masks from here alone.
#pragma once

#include <algorithm>

#include "attention/attention.h"

namespace jaxkern::attention {

// In one batch entry, query i sees key j if j < keys and j - i <= reach. The visible range only
// moves forward from one row to the next, so a block's first and last row speak for all of it.
struct Visibility {
  int queries;
  int keys;
  int reach;

  static JK_HOST_DEVICE Visibility of(const Problem& problem, int batch) {
    const int queries = problem.sizes.queries, keys = problem.sizes.keys;
    const int reach = problem.is_causal ? problem.query_offset[batch] : keys;
    return {queries, keys, std::min(std::max(reach, -queries), keys)};
  }

  JK_HOST_DEVICE Range keys_of(int query) const { return {0, std::min(query + reach + 1, keys)}; }

  JK_HOST_DEVICE Range queries_of(int key) const {
    return {key < keys ? std::max(key - reach, 0) : kNever, queries};
  }

  // Whether a block needs no mask. Rows past the last query count as seeing: nobody reads them.
  JK_HOST_DEVICE bool shows_all(Range some_queries, Range some_keys) const {
    return some_keys.end <= keys_of(some_queries.begin).end;
  }

  // The blocks of `block_size` keys of which these queries see any. Never empty: where nothing is
  // visible, one wholly masked block yields the zeros without a code path of their own.
  JK_HOST_DEVICE Range key_blocks(Range some_queries, int block_size) const {
    const int end = keys_of(std::min(some_queries.end, queries) - 1).end;
    return {0, ceil_div(std::max(end, 1), block_size)};
  }

  // Likewise the blocks of queries that see any of these keys.
  JK_HOST_DEVICE Range query_blocks(Range some_keys, int block_size) const {
    const int begin = queries_of(some_keys.begin).begin;
    return {std::min(begin, queries - 1) / block_size, ceil_div(queries, block_size)};
  }

 private:
  static constexpr int kNever = 2 * kMaxLength;
};

}  // namespace jaxkern::attention
