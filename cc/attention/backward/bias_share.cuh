// Which tiles of scores add to one tile of the gradient of a bias, and where their sum goes.
#pragma once

#include "attention/options/patch.cuh"

namespace jaxkern::attention {

// Those of the batch entries and heads, queries and keys along which the bias is broadcast. Tiles
// of another size than PartialSums names will do only where no query or key is folded.
template <int kQueries, int kKeys>
class BiasShare {
 public:
  struct Term {
    int batch, head, first_query, first_key;

    JK_DEVICE Coverage coverage(const BlockMap& map, const Band& band) const {
      return map.at(tiling(), band, batch, head, first_query / kQueries, first_key / kKeys);
    }
  };

  static JK_HOST_DEVICE Tiling tiling() { return {Rows::kQueries, kQueries, kKeys}; }

  static JK_HOST_DEVICE int count(const PartialSums& sums) {
    return sums.parts * sums.matrices * ceil_div(sums.rows, kQueries) *
           ceil_div(sums.columns, kKeys);
  }

  JK_DEVICE BiasShare(const Sizes& sizes, const PartialSums& sums, uint32_t index)
      : sizes_(sizes), sums_(sums) {
    const int across = ceil_div(sums_.columns, kKeys), down = ceil_div(sums_.rows, kQueries);
    first_column = index % across * kKeys;
    first_row = index / across % down * kQueries;
    matrix = index / across / down;
    key_folds_ = sums_.columns < sizes_.keys ? ceil_div(sizes_.keys, kKeys) : 1;
    query_folds_ = sums_.rows < sizes_.queries ? ceil_div(sizes_.queries, kQueries) : 1;

    const int part = matrix / sums_.matrices;
    const int64_t all =
        int64_t{sizes_.batch * sizes_.heads / sums_.matrices} * query_folds_ * key_folds_;
    const int64_t first = all * part / sums_.parts;
    terms = all * (part + 1) / sums_.parts - first;
    first_key_fold_ = first % key_folds_;
    first_rows_ = first / key_folds_;
  }

  JK_DEVICE Term operator[](uint32_t term) const {
    const uint32_t key_fold = first_key_fold_ + term, rows = first_rows_ + key_fold / key_folds_;
    const int sequence = sums_.first_sequence(matrix % sums_.matrices) +
                         sums_.further_sequences(rows / query_folds_);
    return {sequence / sizes_.heads, sequence % sizes_.heads,
            first_row + int(rows % query_folds_) * kQueries,
            first_column + int(key_fold % key_folds_) * kKeys};
  }

  int matrix;  // Counted through all parts.
  int first_row, first_column;
  int terms;

 private:
  const Sizes& sizes_;
  const PartialSums& sums_;
  uint32_t key_folds_, query_folds_, first_key_fold_, first_rows_;
};

// The sums have the inputs' type T, or float32.
template <class T, int kColumns>
JK_DEVICE void write_sums(const PartialSums& sums, const Fragment<kColumns>& fragment, int matrix,
                          int row, int column) {
  const auto write = [&]<class Element>(Element* data) {
    Element* origin = data + (int64_t{matrix} * sums.rows + row) * sums.columns + column;
    store(fragment, {1, 1},
          MatrixView<Element>{origin, sums.columns, sums.rows - row, sums.columns - column});
  };
  if (sizeof(T) == 4 || sums.is_float32) {
    write(static_cast<float*>(sums.data));
  } else {
    write(static_cast<T*>(sums.data));
  }
}

}  // namespace jaxkern::attention
