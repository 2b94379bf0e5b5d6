// A softmax's statistics from the float32 accumulators, for each segment of a row of logits.
//
// For the gradient, the logits are kept as float16 offsets from their segment's maximum. Those
// with any probability are small, and so lose less than the probability would in bfloat16.
#pragma once

#include "gemm/epilogue/deferred.cuh"

namespace jaxkern::gemm {

template <class T, int kColumns>
class Epilogue<Logits, T, kColumns> {
 public:
  using Rounded = std::conditional_t<sizeof(T) == 2, float16, float>;
  static constexpr int kSides = 2;

  JK_DEVICE explicit Epilogue(const Logits& options) : options_(options) {}

  JK_DEVICE const int* row_indices() const { return options_.labels; }

  JK_DEVICE bool prepare(Fragment<kColumns>& sums, Patch patch, const int (&labels)[2]) const {
    bool is_plain = !options_.bias.parts[0] && options_.softcap == 0 && options_.scale == 1 &&
                    !options_.moments && !options_.counts &&
                    patch.first_column + kColumns <= patch.n;
    repeat<2>(
        [&](int half) { is_plain &= unsigned(labels[half] - patch.first_column) >= kColumns; });
    // The tensor cores wait meanwhile, and every branch over an option's code is a cache miss.
    __all_sync(kAllLanes, is_plain) ? reduce<true>(sums, patch, labels)
                                    : reduce<false>(sums, patch, labels);
    return options_.offsets.parts[0];
  }

  JK_DEVICE void finish(Cell cell, const Run<Rounded> (&runs)[kSides]) const {
    repeat<kSides>([&](int side) {
      const int column = cell.column + side * kColumns / 2;
      store_run(cell.room > -kColumns && column < options_.offsets.row_stride,
                options_.offsets.at<Rounded>(0, cell.row, column), runs[side]);
    });
  }

 private:
  static constexpr int kCount = kSegmentColumns / 4;
  static constexpr float kLowestOffset = -65504;
  using Values = Vector<float, kCount>;

  // Of a lane's value, from the lane's first.
  static JK_DEVICE constexpr int column_of(int i) { return i / 2 * 8 + i % 2; }

  // One row of one segment at a time: each option's branch may cost a second copy of its registers.
  template <bool kIsPlain>
  JK_DEVICE void reduce(Fragment<kColumns>& sums, Patch patch, const int (&labels)[2]) const {
    repeat<2>([&](int half) {
      const int row = patch.first_row + fragment_row(half);
      const bool exists = fragment_row(half) < patch.rows;
      repeat<kColumns / kSegmentColumns>([&](int segment) {
        const auto sum = [&](int i) -> float& {
          return sums.values[segment * kSegmentColumns / 2 + i / 2 * 4 + 2 * half + i % 2];
        };
        const int column = patch.first_column + segment * kSegmentColumns;
        Values values;
        repeat<kCount>([&](int i) { values[i] = sum(i); });
        if constexpr (!kIsPlain) {
          to_logits(values, column, patch);
          pick(values, (exists ? labels[half] : -1) - column, options_.label_logits + row);
        }
        const int64_t index =
            int64_t{row} * ceil_div(patch.n, kSegmentColumns) + column / kSegmentColumns;
        to_offsets<kIsPlain>(values, [&](float* statistic, float value) {
          store_if(exists && column < patch.n && lane_in_quad() == 0, statistic + index, value);
        });
        repeat<kCount>([&](int i) { sum(i) = values[i]; });
      });
    });
  }

  JK_DEVICE void to_logits(Values& values, int first_column, Patch patch) const {
    const int n = patch.n;
    const int own_first = first_column + fragment_first_column();
    if (options_.bias.parts[0] && patch.matrix >= 0 && first_column < n) {
      const float* bias = options_.bias.at<float>(0, patch.matrix, own_first);
      repeat<kCount / 2>([&](int i) {
        const float2 pair = __ldg(reinterpret_cast<const float2*>(bias) + 4 * i);
        values[2 * i] += pair.x, values[2 * i + 1] += pair.y;
      });
    }
    if (const float cap = options_.softcap) {
      const float inverse = rough_quotient(1.f, cap);
      repeat<kCount>([&](int i) {
        if (values[i] != -kInfinity) values[i] = cap * any_tanh(values[i] * inverse);
      });
    }
    if (options_.scale != 1) repeat<kCount>([&](int i) { values[i] *= options_.scale; });
    if (first_column + kSegmentColumns > n) {
      repeat<kCount>(
          [&](int i) { values[i] = column_of(i) < n - own_first ? values[i] : -kInfinity; });
    }
  }

  static JK_DEVICE void pick(const Values& logits, int column, float* target) {
    const bool is_here = unsigned(column) < kSegmentColumns;
    if (!__any_sync(kAllLanes, is_here)) return;
    float picked = 0;
    repeat<kCount>([&](int i) {
      if (column_of(i) == column - fragment_first_column()) picked = logits[i];
    });
    store_if(is_here && column % 8 / 2 == lane_in_quad(), target, picked);
  }

  // In four chains, which leaves the compiler independent instructions.
  static JK_DEVICE float sum_of(auto term) {
    auto sums = Vector<float, 4>::all(-0.f);
    repeat<kCount>([&](int i) { sums[i % 4] += term(i); });
    return quad_sum(sums.sum());
  }

  template <bool kIsPlain>
  JK_DEVICE void to_offsets(Values& values, auto write) const {
    auto maxima = Vector<float, 4>::all(-kInfinity);
    repeat<kCount>([&](int i) { maxima[i % 4] = fmaxf(maxima[i % 4], values[i]); });
    const float maximum = quad_max(fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])));
    write(options_.maxima, maximum);
    repeat<kCount>([&](int i) { values[i] -= maximum == -kInfinity ? 0 : maximum; });

    if (!kIsPlain && options_.moments) {
      float moment = 0;
      write(options_.sums, sum_of([&](int i) {
              const float power = fast_exp(values[i]);
              moment = fmaf(power, fmaxf(values[i], kLowestOffset), moment);
              return power;
            }));
      write(options_.moments, quad_sum(moment));
    } else {
      write(options_.sums, sum_of([&](int i) { return fast_exp(values[i]); }));
    }
    if (kIsPlain || !options_.counts) return;
    const auto exists = [&](int i) { return values[i] != -kInfinity; };
    write(options_.counts, sum_of([&](int i) { return exists(i) ? 1.f : 0.f; }));
    write(options_.offset_sums, sum_of([&](int i) { return exists(i) ? values[i] : 0.f; }));
    if constexpr (sizeof(Rounded) == 4) return;
    // A class that exists must not round to one that does not.
    repeat<kCount>([&](int i) {
      if (exists(i) && values[i] < kLowestOffset) values[i] = kLowestOffset;
    });
  }

  const Logits& options_;
};

}  // namespace jaxkern::gemm
