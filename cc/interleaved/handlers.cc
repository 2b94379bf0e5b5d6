// `packed` is [..., S, B, H, parts, D]. Its last two parts are the keys and the values. The queries
// are a third part before those, or else `query`, which like `out` is [..., T, B, H, D].
#include <cmath>

#include "ffi/targets.h"
#include "interleaved/gemm.h"

namespace jaxkern::ffi {
namespace {

using namespace interleaved;

int64_t extent(const Buffer& buffer, size_t from_end) {
  const auto dimensions = buffer.dimensions();
  require(dimensions.size() >= from_end && buffer.element_count() != 0,
          "an array is empty or has too few axes");
  return dimensions[dimensions.size() - from_end];
}

int length(const Buffer& buffer, size_t from_end) {
  require(extent(buffer, from_end) < kTooLong, "lengths and head sizes must be below 2^30");
  return extent(buffer, from_end);
}

// Finds the matrices of each head in the buffers of a call, and forms their GEMMs.
class Heads {
 public:
  explicit Heads(const Call& call) : call_(call), packed_(call.get("packed")) {
    keys_ = queries_ = length(packed_, 5);
    parts_ = length(packed_, 2);
    size_ = length(packed_, 1);
    if (const auto query = call.find("query")) queries_ = length(*query, 4);
    if (const auto weights = call.find("weights")) queries_ = length(*weights, 2);
    require(!call.has_float64() && parts_ >= 2 && parts_ <= 3,
            "packed must have 2 or 3 parts, of 16 or 32 bits");
    const int64_t inner = extent(packed_, 4) * extent(packed_, 3);
    const int64_t elements = packed_.element_count();
    batch_ = {.outer = elements / (inner * keys_ * parts_ * size_),
              .inner = inner,
              .type = call.floats("packed", elements).type,
              .highest_precision = call.attribute<bool>("highest_precision")};
  }

  int parts() const { return parts_; }
  float scale() const { return 1 / std::sqrt(double(size_)); }

  Matrices keys(const char* name) const { return part(name, keys_, parts_, parts_ - 2); }
  Matrices values(const char* name) const { return part(name, keys_, parts_, parts_ - 1); }
  Matrices unpacked(const char* name) const { return part(name, queries_, 1, 0); }
  Matrices queries(const char* packed_name, const char* own_name) const {
    return parts_ == 3 ? part(packed_name, queries_, parts_, 0) : unpacked(own_name);
  }

  Matrices scores(const char* name) const {
    const int64_t inner_stride = int64_t{queries_} * keys_;
    const int64_t outer_stride = batch_.inner * inner_stride;
    return {data(name, outer_stride), outer_stride, inner_stride, keys_};
  }

  // [T, S] = [T, D] @ [S, D].T
  Gemm over_features(Matrices result, Matrices left, Matrices right, float scale) const {
    return {result, left, right, Transposed::kRight, queries_, keys_, size_, scale};
  }
  // [T, D] = [T, S] @ [S, D]
  Gemm over_keys(Matrices result, Matrices left, Matrices right, float scale) const {
    return {result, left, right, Transposed::kNeither, queries_, size_, keys_, scale};
  }
  // [S, D] = [T, S].T @ [T, D]
  Gemm over_queries(Matrices result, Matrices left, Matrices right, float scale,
                    Range parts) const {
    return {result, left, right, Transposed::kLeft, keys_, size_, queries_, scale, parts};
  }

  void launch(const std::vector<Gemm>& gemms) const { launch_gemms(batch_, gemms, call_.stream()); }

 private:
  char* data(const char* name, int64_t outer_stride) const {
    return static_cast<char*>(
        call_.data(name, packed_.element_type(), batch_.outer * outer_stride));
  }

  Matrices part(const char* name, int tokens, int parts, int index) const {
    const int64_t inner_stride = int64_t{parts} * size_, row_stride = batch_.inner * inner_stride;
    const int64_t outer_stride = tokens * row_stride;
    return {data(name, outer_stride) + int64_t{index} * size_ * size_of(batch_.type), outer_stride,
            inner_stride, row_stride};
  }

  const Call& call_;
  Buffer packed_;
  int queries_, keys_, parts_, size_;
  Batch batch_;
};

void scores_forward(const Call& call) {
  const Heads heads(call);
  heads.launch({heads.over_features(heads.scores("scores"), heads.queries("packed", "query"),
                                    heads.keys("packed"), heads.scale())});
}

void scores_backward(const Call& call) {
  const Heads heads(call);
  const Matrices scores_grad = heads.scores("scores_grad");
  std::vector<Gemm> gemms;
  if (heads.parts() == 3 || call.find("query_grad")) {
    gemms.push_back(heads.over_keys(heads.queries("packed_grad", "query_grad"), scores_grad,
                                    heads.keys("packed"), heads.scale()));
  }
  if (call.find("packed_grad")) {
    gemms.push_back(heads.over_queries(heads.keys("packed_grad"), scores_grad,
                                       heads.queries("packed", "query"), heads.scale(),
                                       /*parts=*/{0, 2}));
  }
  heads.launch(gemms);
}

void values_forward(const Call& call) {
  const Heads heads(call);
  heads.launch(
      {heads.over_keys(heads.unpacked("out"), heads.scores("weights"), heads.values("packed"), 1)});
}

void values_backward(const Call& call) {
  const Heads heads(call);
  const Matrices out_grad = heads.unpacked("out_grad");
  std::vector<Gemm> gemms;
  if (call.find("packed_grad")) {
    gemms.push_back(heads.over_queries(heads.values("packed_grad"), heads.scores("weights"),
                                       out_grad, 1, /*parts=*/{1 - heads.parts(), 1}));
  }
  if (call.find("weights_grad")) {
    gemms.push_back(
        heads.over_features(heads.scores("weights_grad"), out_grad, heads.values("packed"), 1));
  }
  heads.launch(gemms);
}

}  // namespace

std::vector<Target> interleaved_targets() {
  return {target<"jaxkern_interleaved_scores_forward", scores_forward>(),
          target<"jaxkern_interleaved_scores_backward", scores_backward>(),
          target<"jaxkern_interleaved_values_forward", values_forward>(),
          target<"jaxkern_interleaved_values_backward", values_backward>()};
}

}  // namespace jaxkern::ffi
