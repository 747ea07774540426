// Speculative decoding: building a tree of drafts, and verifying a chain or a tree.
//
// chain.h, tree_walk.h and tree_build.h hold the logic for one request, which both devices run. Each takes a
// `team`: a CTA on the GPU, and one thread on the CPU.
#pragma once

#include "kernels/common/device.h"
#include "kernels/common/dtype.h"
#include "kernels/common/index_array.h"
#include "kernels/common/random.h"

namespace kernrt::speculation {

// The root's parent, padding, and what bad values give.
inline constexpr int32_t kNone = -1;
inline constexpr int32_t kMaxNodes = 1024;

// The last token is drawn in two steps, each with a uniform of its own: a block, then a token in it.
inline constexpr int32_t kBlockTokens = 1024;
inline constexpr int32_t kMaxBlocks = 1024;
inline constexpr int32_t kMaxVocabulary = kMaxBlocks * kBlockTokens;

inline constexpr uint32_t kDrawQuad = kFirstSpeculationQuad;
// The bits that test the drafts against one row of the target.
KERNRT_HD uint32_t test_quad(int32_t row) { return kDrawQuad + 1 + row; }

// A parent comes before its child, which rules out cycles, and leaves the root none.
KERNRT_HD bool is_parent_or_none(int64_t parent, int32_t node) { return parent >= kNone && parent < node; }

// Strided int32 or int64 values, a row for each request.
struct IndexMatrix {
  IndexArray array;
  int64_t row_stride = 0;

  KERNRT_HD explicit operator bool() const { return bool{array}; }

  KERNRT_HD int64_t largest() const { return array.wide ? INT64_MAX : INT32_MAX; }

  KERNRT_HD int64_t at(int32_t request, int64_t column) const {
    return array.at_offset(request * row_stride + column * array.stride);
  }

  KERNRT_HD void store(int32_t request, int32_t column, int64_t value) const {
    void* data = const_cast<void*>(array.data);
    const int64_t offset = request * row_stride + column * array.stride;
    if (array.wide) {
      static_cast<int64_t*>(data)[offset] = value;
    } else {
      static_cast<int32_t*>(data)[offset] = static_cast<int32_t>(value);
    }
  }
};

// [batch, rows, vocabulary]
struct Probabilities {
  const void* data = nullptr;
  int64_t request_stride = 0, row_stride = 0;  // in elements

  KERNRT_HD explicit operator bool() const { return data != nullptr; }

  template <class T>
  KERNRT_HD const T* row(int32_t request, int32_t row) const {
    return static_cast<const T*>(data) + request * request_stride + row * row_stride;
  }
};

struct Shape {
  int32_t batch;
  int32_t nodes;  // the target's rows in a request: one more than a chain's drafts
  int32_t vocabulary;
  DType dtype;
  bool aligned;  // every row of probabilities starts on a pack

  KERNRT_HD int32_t blocks() const { return ceil_div(vocabulary, kBlockTokens); }
};

// What chains and trees share.
struct Verification {
  Shape shape;
  Probabilities target, draft;
  IndexMatrix draft_ids, tokens, accepted;
  void* scratch;
  Seeds seeds;
};

struct ChainParams : Verification {
  IndexMatrix passed;  // may be empty
};

struct TreeParams : Verification {
  bool is_greedy;
  int32_t max_depth;
  float threshold_single, threshold_acc;
  IndexMatrix parents, target_ids, path;
};

struct BuildParams {
  int32_t batch, nodes;
  int32_t top_k;    // 0 unless the tree is in EAGLE's form
  int64_t entries;  // in a row of `parents`
  IndexMatrix parents, selected, prefix_lens, out_parents, positions;
  uint8_t* mask;
  int64_t mask_stride;
  bool packed;
};

// Where a request's walk ended, and so what its last token is drawn from: a row of the target, less the same
// row of the draft or less some tokens.
struct Verdict {
  int32_t accepted = kNone;  // stays so for bad values, and then nothing is drawn
  int32_t row = 0;
  bool subtracts_draft = false;
  int32_t rejected_count = 0;
  const int32_t* rejected = nullptr;
};

// Of one block. The draw falls back on the `whole` row if no block has anything `left`.
struct alignas(8) Mass {
  float left, whole;
};

// The memory that a team shares, for any of the ops.
KERNRT_HD constexpr int workspace_bytes(int32_t nodes) { return (5 * nodes + 1) * 4; }

void run_cpu(const ChainParams& params);
void run_cpu(const TreeParams& params);
void run_cpu(const BuildParams& params);
void run_cuda(const ChainParams& params, const Stream& stream);
void run_cuda(const TreeParams& params, const Stream& stream);
void run_cuda(const BuildParams& params, const Stream& stream);
void run_greedy_cuda(const TreeParams& params, const Stream& stream);

}  // namespace kernrt::speculation
