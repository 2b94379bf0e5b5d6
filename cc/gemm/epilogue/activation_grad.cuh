// The derivative of an activation or a gate, in the epilogue of the GEMM that follows its gradient.
//
// It also writes the activation again, for the next weight's gradient. A routing weight's gradient
// is the dot product of that with the GEMM's row, so no expert's output has to be kept.
#pragma once

#include "common/activation.cuh"
#include "common/tile.cuh"
#include "gemm/epilogue/deferred.cuh"

namespace jaxkern::gemm {

template <class T, int kColumns>
class Epilogue<ActivationGrad, T, kColumns> {
 public:
  using Rounded = T;
  static constexpr int kSides = 1;

  JK_DEVICE explicit Epilogue(const ActivationGrad& options) : options_(options) {}

  JK_DEVICE const int* row_indices() const { return options_.row_indices; }

  JK_DEVICE bool prepare(Fragment<kColumns>&, Patch, const int (&)[2]) const { return true; }

  struct Input {
    Run<T> parts[2][kWarpSize];
    float factors[kWarpSize];
  };

  JK_DEVICE void fetch(Cell cell, Input& input) const {
    const Matrices& source = options_.preactivation;
    const auto copy = [&](int part) {
      const auto* run = source.at<T>(part, cell.indexed_row, cell.column);
      repeat<sizeof(Run<T>) / kPieceBytes>([&](int i) {
        sm80::copy_or_clear_with_neighbours_async(
            shared_address(&input.parts[part][cell.lane]) + i * kPieceBytes,
            reinterpret_cast<const uint4*>(run) + i, cell.room > 0);
      });
    };
    copy(0);
    if (source.is_pair()) copy(1);
    if (options_.factors) {
      sm80::copy_async<sizeof(float)>(input.factors + cell.lane,
                                      options_.factors + cell.indexed_row);
    }
  }

  JK_DEVICE void finish(auto locate, const Run<T> (&runs)[kSides], const Input& input) {
    const int lane = fresh_thread_index() % kWarpSize;
    const Matrices& grads = options_.preactivation_grad;
    // Both become their gradients. Without a gate, up is ones.
    Run<T> gates = Run<T>::load_shared(&input.parts[0][lane]), activated;
    Run<T> ups = grads.is_pair() ? Run<T>::load_shared(&input.parts[1][lane]) : ones();
    const float factor = options_.factors ? input.factors[lane] : 1;
    float dot = 0;
    with_gate(options_.activation, [&]<class G>() {
      // A pair at a time, since the accumulators and the deferred runs leave few registers.
      repeat<kRunLength / 2>([&](int pair) {
        const float2 gate = pair_of(gates, pair), up = pair_of(ups, pair);
        const float2 grad = pair_of(runs[0], pair);
        const float2 value = {G::value(gate.x, up.x), G::value(gate.y, up.y)};
        const GateGradients x = G::gradients(gate.x, up.x, grad.x * factor);
        const GateGradients y = G::gradients(gate.y, up.y, grad.y * factor);
        dot = fmaf(grad.y, value.y, fmaf(grad.x, value.x, dot));
        set_pair(activated, pair, {value.x * factor, value.y * factor});
        set_pair(gates, pair, {x.gate, y.gate});
        set_pair(ups, pair, {x.up, y.up});
      });
    });
    const Cell cell = locate();
    const bool exists = cell.room > 0;
    store_run(exists, grads.at<T>(0, cell.row, cell.column), gates);
    store_run(exists && grads.is_pair(), grads.at<T>(1, cell.row, cell.column), ups);
    store_run(exists, options_.activated.at<T>(0, cell.row, cell.column), activated);

    dot_ += exists ? dot : 0;
    if (!options_.factors_grad || !cell.ends_segment) return;
    const int segment = unsigned(cell.column) / kSegmentColumns;
    store_if(cell.lane % 4 == 0 && cell.room > kQuadColumns - kSegmentColumns,
             options_.factors_grad + int64_t{cell.indexed_row} * options_.segments + segment,
             quad_sum(dot_));
    dot_ = 0;
  }

 private:
  static JK_DEVICE Run<T> ones() { return Run<T>::from(Vector<float, kRunLength>::all(1).values); }

  static JK_DEVICE float2 pair_of(const Run<T>& run, int pair) {
    if constexpr (Run<T>::kInPairs) {
      return unpack_pair<T>(run.words[pair]);
    } else {
      return {run.words[2 * pair], run.words[2 * pair + 1]};
    }
  }

  static JK_DEVICE void set_pair(Run<T>& run, int pair, float2 values) {
    if constexpr (Run<T>::kInPairs) {
      run.words[pair] = pack_pair<T>(values.x, values.y);
    } else {
      run.words[2 * pair] = values.x, run.words[2 * pair + 1] = values.y;
    }
  }

  const ActivationGrad& options_;
  float dot_ = 0;
};

}  // namespace jaxkern::gemm
