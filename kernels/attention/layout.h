// A plan's workspace as a whole: a schedule for each of its parts, and the notes that those are derived from.
//
// An ordinary plan has one part. Each level of shared prefixes adds one before it, whose requests are the
// level's groups. A sparse plan's one part has a request for each row of blocks, and one for any tokens left.
#pragma once

#include "kernels/attention/schedule.h"

namespace kernrt::attention {

inline constexpr int32_t kMaxLevels = 64;

struct Sharing {
  int32_t levels = 0, max_groups = 0;
};

struct Sparsity {
  int32_t block_tokens = 0, block_keys = 0;
  int32_t max_rows = 0, max_blocks = 0;
};

struct Notes {
  Request* requests;  // as they were given
  TokenView* views;
  int32_t* counts;  // for each request: the keys that its prefixes cover, or its first row of blocks
  int32_t* blocks;  // the columns of a sparse pattern
};

// The workspace's size is linear in the bounds, so that traced Python can work it out.
struct WorkspaceTerms {
  static constexpr int64_t kPerTile = sizeof(WorkItem) + sizeof(Span),
                           kPerNote = sizeof(Request) + sizeof(int32_t);
  int64_t per_request, per_token, fixed;

  explicit WorkspaceTerms(const Shape& shape)
      : per_request(round_up(2 * kPerNote + (1 + shape.kv_heads) * kPerTile, 16)),
        per_token(round_up(sizeof(TokenView) + ceil_div(kPerTile * shape.qo_heads, kLongRows), 16)),
        fixed(sizeof(Header) + 2 * kMaxCtas * (sizeof(WorkItem) + sizeof(MergeJob)) +
              (kMaxCtas + 1) * sizeof(Taker) + per_request + 16) {}
};

struct Layout {
  Shape shape;
  Sharing sharing;
  Sparsity sparsity;

  int32_t last_part() const { return sharing.levels; }
  bool is_derived() const { return sharing.levels > 0 || shape.sparse; }

  // Where views say what each token sees, the planner gives all of a request's tiles the same keys.
  Shape shape_of(int32_t part) const {
    if (part == last_part() && !shape.sparse) return shape;
    Shape derived = shape;
    derived.causal = false;
    derived.window_left = kNoWindow;
    derived.batch = shape.sparse ? sparsity.max_rows + 1 : sharing.max_groups;
    derived.max_qo_len = shape.sparse ? lesser(shape.max_qo_len, sparsity.block_tokens)
                                      : static_cast<int32_t>(lesser<int64_t>(
                                            int64_t{shape.max_qo_len} * shape.batch, shape.max_tokens));
    return derived;
  }

  int64_t part_bytes() const {
    const WorkspaceTerms terms(shape);
    return terms.fixed + terms.per_request * (shape.batch + sharing.max_groups + sparsity.max_rows) +
           terms.per_token * shape.max_tokens;
  }

  int64_t bytes() const { return (last_part() + 1) * part_bytes() + sizeof(int32_t) * sparsity.max_blocks; }

  Schedule schedule_of(int32_t part, void* workspace, const Config& config) const {
    uint64_t seed = 0xcbf29ce484222325;
    for (int32_t field : {part, shape.batch, sharing.levels, sharing.max_groups, sparsity.block_keys,
                          sparsity.max_rows, sparsity.max_blocks})
      seed = hashed(seed, field);
    return Schedule(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(workspace) + part * part_bytes()),
                    shape_of(part), config, seed);
  }

  // They end the workspace, in room that the last schedule leaves.
  Notes notes_of(void* workspace) const {
    const int64_t note_bytes = WorkspaceTerms::kPerNote * shape.batch + sizeof(TokenView) * shape.max_tokens;
    Carver carve(workspace);
    carve.address += (last_part() + 1) * part_bytes() - round_up(note_bytes, 16);
    Notes notes;
    carve(notes.requests, shape.batch);
    carve(notes.views, shape.max_tokens);
    carve(notes.counts, shape.batch);
    carve(notes.blocks, sparsity.max_blocks);
    return notes;
  }
};

}  // namespace kernrt::attention
