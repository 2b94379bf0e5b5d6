#include "attention/attention.h"

#include <algorithm>
#include <climits>

#include "ffi/targets.h"

namespace jaxkern::ffi {
namespace {

using namespace attention;

// The extent of the axis that is `from_end` places from the end of [..., token, head, feature].
int64_t extent(const Buffer& buffer, size_t from_end) {
  const auto dimensions = buffer.dimensions();
  if (dimensions.size() < 3 || buffer.element_count() == 0) {
    throw std::invalid_argument("query, key and value need three axes or more, none of them empty");
  }
  return dimensions[dimensions.size() - from_end];
}

// Reads the buffers of a call, whose sizes all follow from query, key and value.
class Reader {
 public:
  explicit Reader(const Call& call) : call_(call), type_(call.get("query").element_type()) {
    if (type_ != DataType::BF16 && type_ != DataType::F16) {
      throw std::invalid_argument("query must be bfloat16 or float16");
    }
    const Buffer query = call.get("query"), key = call.get("key");
    const int64_t queries = extent(query, 3), heads = extent(query, 2), size = extent(query, 1);
    sizes_ =
        checked_sizes(query.element_count() / (queries * heads * size), queries, extent(key, 3),
                      heads, extent(key, 2), size, extent(call.get("value"), 1));
  }

  Problem problem() const {
    return {.type = type_ == DataType::BF16 ? ElementType::kBfloat16 : ElementType::kFloat16,
            .sizes = sizes_,
            .query = like_query("query"),
            .key = like_key("key"),
            .value = like_value("value"),
            .out = like_out("out"),
            .residual = static_cast<float*>(call_.data("residual", DataType::F32, rows())),
            .scale = scale(),
            .query_offset = query_offset(),
            .is_causal = call_.attribute<bool>("is_causal")};
  }

  Gradients gradients() const {
    return {.out = like_out("out_grad"),
            .residual = optional_rows("residual_grad"),
            .query = like_query("query_grad"),
            .key = like_key("key_grad"),
            .value = like_value("value_grad"),
            .scale = optional_rows("scale_grad")};
  }

 private:
  HeadArray dense(const char* name, int64_t tokens, int64_t heads, int64_t features) const {
    const int64_t token_stride = heads * features, batch_stride = tokens * token_stride;
    return {call_.data(name, type_, sizes_.batch * batch_stride), batch_stride, token_stride,
            features};
  }
  HeadArray like_query(const char* name) const {
    return dense(name, sizes_.queries, sizes_.heads, sizes_.head_size);
  }
  HeadArray like_key(const char* name) const {
    return dense(name, sizes_.keys, sizes_.key_heads, sizes_.head_size);
  }
  HeadArray like_value(const char* name) const {
    return dense(name, sizes_.keys, sizes_.key_heads, sizes_.value_size);
  }
  HeadArray like_out(const char* name) const {
    return dense(name, sizes_.queries, sizes_.heads, sizes_.value_size);
  }

  int64_t rows() const { return int64_t{sizes_.batch} * sizes_.queries * sizes_.heads; }
  float* optional_rows(const char* name) const {
    return static_cast<float*>(call_.data_or_null(name, DataType::F32, rows()));
  }

  PerBatch<float> scale() const {
    if (void* array = call_.data_or_null("scale", DataType::F32, sizes_.batch)) {
      return {0, static_cast<const float*>(array)};
    }
    return {float(call_.attribute<double>("scale")), nullptr};
  }

  PerBatch<int> query_offset() const {
    if (void* array = call_.data_or_null("query_offset", DataType::S32, sizes_.batch)) {
      return {0, static_cast<const int*>(array)};
    }
    return {int(std::clamp<int64_t>(call_.attribute<int64_t>("query_offset"), INT_MIN, INT_MAX)),
            nullptr};
  }

  const Call& call_;
  DataType type_;
  Sizes sizes_;
};

void forward(const Call& call) {
  launch_forward(Reader(call).problem(), call.workspace(forward_workspace_bytes()), call.stream());
}

void backward(const Call& call) {
  const Reader reader(call);
  const Problem problem = reader.problem();
  launch_backward(problem, reader.gradients(),
                  call.workspace(backward_workspace_bytes(problem.sizes)), call.stream());
}

}  // namespace

std::vector<Target> attention_targets() {
  return {target<"jaxkern_attention_forward", forward>(),
          target<"jaxkern_attention_backward", backward>()};
}

}  // namespace jaxkern::ffi
