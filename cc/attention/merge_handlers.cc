#include "attention/merge.h"
#include "ffi/targets.h"

namespace jaxkern::ffi {
namespace {

using namespace attention;

// Reads the buffers of a call, whose sizes all follow from out_a.
class Reader {
 public:
  explicit Reader(const Call& call) : call_(call), first_(call.get("out_a")) {
    require(first_.dimensions().size() != 0 && first_.element_count() != 0 && !call.has_float64() &&
                first_.dimensions().back() < kTooWideToMerge,
            "out_a must have rows of 1 to 2^30 - 1 numbers of 16 or 32 bits");
    width_ = first_.dimensions().back();
    rows_ = first_.element_count() / width_;
  }

  Merge merge() const {
    return {call_.floats("out_a", rows_ * width_).type, rows_, width_,
            attended("out_a", "residual_a"), attended("out_b", "residual_b")};
  }

  Attended attended(const char* out_name, const char* lse_name) const {
    return {out(out_name), static_cast<float*>(call_.data(lse_name, DataType::F32, rows_))};
  }

  Attended cotangents() const {
    return {out("out_grad"),
            static_cast<float*>(call_.data_or_null("residual_grad", DataType::F32, rows_))};
  }

 private:
  void* out(const char* name) const {
    return call_.data(name, first_.element_type(), rows_ * width_);
  }

  const Call& call_;
  Buffer first_;
  int64_t rows_;
  int width_;
};

void forward(const Call& call) {
  const Reader reader(call);
  launch_merge_forward(reader.merge(), reader.attended("out", "residual"), call.stream());
}

void backward(const Call& call) {
  const Reader reader(call);
  launch_merge_backward(reader.merge(), reader.cotangents(),
                        reader.attended("out_a_grad", "residual_a_grad"),
                        reader.attended("out_b_grad", "residual_b_grad"), call.stream());
}

}  // namespace

std::vector<Target> merge_targets() {
  return {target<"jaxkern_merge_attention_forward", forward>(),
          target<"jaxkern_merge_attention_backward", backward>()};
}

}  // namespace jaxkern::ffi
