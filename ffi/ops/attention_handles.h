// How a plan reaches the ops of attention and of MLA: as arguments from TVM-FFI, and as a handle from C.
#pragma once

#include "ffi/ops/attention_spec.h"
#include "ffi/runtime/export.h"

namespace kernrt::ffi {

// What makes a workspace a plan. TVM-FFI callers pass it with every call; in C the handle holds it.
struct PlanIdentity {
  std::string_view config = "";
  PlanCapacity capacity;
  const AttentionSpec* from_handle = nullptr;

  void declare(Declaration& op) const {
    op.option("config", config,
              "the fields of attention_config, as name=value,name=value; or mla: and those of mla_config")
        .not_in_c_struct();
    op.option("batch_size", capacity.batch_size, "").not_in_c_struct();
    op.option("max_tokens", capacity.max_tokens, "").not_in_c_struct();
    op.option("max_qo_len", capacity.max_qo_len, "").not_in_c_struct();
    op.option("max_kv_len", capacity.max_kv_len, "").not_in_c_struct();
    op.option("prefix_levels", capacity.prefix_levels, "").not_in_c_struct();
    op.option("max_prefix_groups", capacity.max_prefix_groups, "").not_in_c_struct();
    op.option("block_queries", capacity.block_queries, "").not_in_c_struct();
    op.option("block_keys", capacity.block_keys, "").not_in_c_struct();
    op.option("max_block_rows", capacity.max_block_rows, "").not_in_c_struct();
    op.option("max_blocks", capacity.max_blocks, "").not_in_c_struct();
  }

  AttentionSpec spec() const {
    return from_handle ? *from_handle : with_capacity(parse_config(config), capacity);
  }
};

struct PlanHandle {
  AttentionSpec spec;
  DLTensor workspace;
  int64_t bytes;

  template <class Method>
  Method bind(const void* args) const {
    Method method{.plan = Tensor(&workspace, "plan"), .identity = {.from_handle = &spec}};
    return from_c_struct(args, method);
  }
};

template <class T>
T& given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

// Checks a configuration, and returns "fixed per_request per_token": a workspace's bytes are linear in those.
template <class Config>
int workspace_terms(void*, const TVMFFIAny* values, int32_t count, TVMFFIAny* result) {
  return guarded_for_ffi(Config::kPythonName, [&] {
    require(count == 1, "got ", count, " arguments, expected the configuration");
    const attention::WorkspaceTerms size(parse_config(text_from(values[0], "config")).shape);
    return_text(std::to_string(size.fixed) + " " + std::to_string(size.per_request) + " " +
                    std::to_string(size.per_token),
                result);
  });
}

template <class Config>
int create_attention(const char* name, const void* config, void** attention) {
  return guarded_for_c(name, [&] {
    given(attention, "attention") = nullptr;
    *attention = new AttentionSpec(from_c_struct<Config>(config).checked());
  });
}

}  // namespace kernrt::ffi
