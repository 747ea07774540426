// C++17 owners for the handles of kernrt.h, and exceptions for its statuses. Call any other op through check:
//   kernrt::check(kernrt_rmsnorm(&args, stream));
#ifndef KERNRT_KERNRT_HPP_
#define KERNRT_KERNRT_HPP_

#include <kernrt/kernrt.h>

#include <memory>
#include <stdexcept>

namespace kernrt {

class StatusError : public std::runtime_error {
 public:
  StatusError(KernrtStatus status, const char* message) : std::runtime_error(message), status_(status) {}
  KernrtStatus status() const noexcept { return status_; }

 private:
  KernrtStatus status_;
};

inline void check(KernrtStatus status) {
  if (status != KERNRT_OK) throw StatusError(status, kernrt_last_error());
}

// A struct of arguments at its defaults: `auto args = kernrt::defaults(kernrt_rmsnorm_args_init);`
template <class Fields>
Fields defaults(void (*init)(Fields*)) {
  Fields fields;
  init(&fields);
  return fields;
}

class Attention {
 public:
  explicit Attention(const KernrtAttentionConfig& config) {
    KernrtAttention* created = nullptr;
    check(kernrt_attention_create(&config, &created));
    handle_.reset(created);
  }

  explicit Attention(const KernrtMlaConfig& config) {
    KernrtAttention* created = nullptr;
    check(kernrt_mla_create(&config, &created));
    handle_.reset(created);
  }

  int64_t workspace_size(const KernrtPlanCapacity& capacity) const {
    int64_t bytes = 0;
    check(kernrt_plan_workspace_size(get(), &capacity, &bytes));
    return bytes;
  }

  const KernrtAttention* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<KernrtAttention, void (*)(KernrtAttention*)> handle_{nullptr, kernrt_attention_destroy};
};

class Plan {
 public:
  // The workspace's memory must outlive the plan. `attention` need not.
  Plan(const Attention& attention, const KernrtPlanCapacity& capacity, const DLTensor& workspace) {
    KernrtPlan* created = nullptr;
    check(kernrt_plan_create(attention.get(), &capacity, &workspace, &created));
    handle_.reset(created);
  }

  int64_t scratch_size() const {
    int64_t bytes = 0;
    check(kernrt_plan_run_scratch_size(get(), &bytes));
    return bytes;
  }

  void update(const KernrtPlanUpdateArgs& lengths, void* stream = nullptr) {
    check(kernrt_plan_update(get(), &lengths, stream));
  }

  void run(const KernrtPlanRunArgs& args, void* stream = nullptr) const {
    check(kernrt_plan_run(get(), &args, stream));
  }

  void run(const KernrtMlaRunArgs& args, void* stream = nullptr) const {
    check(kernrt_mla_run(get(), &args, stream));
  }

  const KernrtPlan* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<KernrtPlan, void (*)(KernrtPlan*)> handle_{nullptr, kernrt_plan_destroy};
};

class AllReduce {
 public:
  AllReduce(const KernrtAllReduceConfig& config, KernrtAllGather all_gather, void* context) {
    KernrtAllReduce* created = nullptr;
    kernrt::check(kernrt_all_reduce_create(&config, all_gather, context, &created));
    handle_.reset(created);
  }

  void sum(const KernrtAllReduceSumArgs& args, void* stream = nullptr) {
    kernrt::check(kernrt_all_reduce_sum(get(), &args, stream));
  }

  void sum_and_add_rmsnorm(const KernrtAllReduceSumAndAddRmsnormArgs& args, void* stream = nullptr) {
    kernrt::check(kernrt_all_reduce_sum_and_add_rmsnorm(get(), &args, stream));
  }

  void check() const { kernrt::check(kernrt_all_reduce_check(get())); }

  KernrtAllReduce* get() const noexcept { return handle_.get(); }

 private:
  std::unique_ptr<KernrtAllReduce, void (*)(KernrtAllReduce*)> handle_{nullptr, kernrt_all_reduce_destroy};
};

}  // namespace kernrt

#endif  // KERNRT_KERNRT_HPP_
