// Derives the requests of a plan's parts from shared prefixes or from a sparse pattern. See layout.h.
#pragma once

#include "kernels/attention/planner.h"

namespace kernrt::attention {

// Fills notes.requests, and notes.counts with each request's first row of blocks of `block_tokens`. Requests
// that a malformed indptr makes overlap are emptied, since a token has only one view.
template <class Team>
KERNRT_HD void note_requests(const PlanParams& given, const Notes& notes, int32_t block_tokens, Team& team) {
  struct Sums {
    int64_t keys, rows;
    int32_t tokens;
    KERNRT_HD Sums operator+(const Sums& other) const {
      return {keys + other.keys, rows + other.rows, greater(tokens, other.tokens)};
    }
  };
  ReadRequest read;
  team.scan(
      given.batch,
      [&](int32_t index) {
        read = read_request(given, index);
        return Sums{read.totals.keys,
                    block_tokens > 0 ? ceil_div<int64_t>(read.request.q_len, block_tokens) : 0,
                    read.request.q_begin + read.request.q_len};
      },
      [&](int32_t index, const Sums& before) {
        read.request.packed_begin = static_cast<int32_t>(lesser<int64_t>(before.keys, INT32_MAX));
        if (read.request.q_begin < before.tokens) read.request = {.q_begin = before.tokens, .index = index};
        notes.requests[index] = read.request;
        notes.counts[index] = static_cast<int32_t>(lesser<int64_t>(before.rows, INT32_MAX));
      });
}

// The request that a token belongs to, or `count`.
KERNRT_HD int32_t request_of(const Request* requests, int32_t count, int32_t token) {
  return first_where(count, [&](int32_t at) { return requests[at].q_begin + requests[at].q_len > token; });
}

// The first token of a request, or the end of all tokens for `index` = the batch size.
KERNRT_HD int32_t first_token(const Notes& notes, int32_t index) {
  return index == 0 ? 0 : notes.requests[index - 1].q_begin + notes.requests[index - 1].q_len;
}

// A group takes the keys from where its members' earlier levels end, if they agree, to its prefix's end. It
// stops before any member's queries, so that causality hides none of them.
KERNRT_HD Request share_prefix(const PrefixParams& params, int32_t level, int32_t group) {
  const Notes& notes = params.notes;
  auto member_at = [&](int32_t at, int32_t least) {
    return static_cast<int32_t>(clamped<int64_t>(params.first_member(level, at), least, params.given.batch));
  };
  const int32_t first = member_at(group, 0), last = member_at(group + 1, first),
                q_begin = first_token(notes, first);
  const Request nothing{q_begin, greater(0, first_token(notes, last) - q_begin)};
  if (nothing.q_len > params.max_group_tokens)
    return {q_begin, nothing.q_len, kNone};  // a member breaks a bound
  const int64_t length = params.length(level, group);

  int32_t begin = kNone, end = static_cast<int32_t>(clamped<int64_t>(length, 0, kMaxKvLen));
  Request reader{.first_key = INT32_MAX};  // the member whose window reaches furthest back
  for (int32_t index = first; index < last; ++index) {
    const Request member = notes.requests[index];
    if (member.q_len == 0) continue;
    if (begin != kNone && begin != notes.counts[index]) return nothing;
    begin = notes.counts[index];
    end = lesser(end, member.kv_len - member.q_len);
    if (member.first_key < reader.first_key) reader = member;
  }
  if (begin == kNone || end <= begin) return nothing;
  for (int32_t index = first; index < last; ++index) notes.counts[index] = end;
  return {nothing.q_begin, nothing.q_len, end, reader.packed_begin, clamped(reader.first_key, begin, end),
          reader.index};
}

template <class Team>
KERNRT_HD void share_prefixes(const PrefixParams& params, Team& team) {
  const PlanParams& given = params.given;
  const Notes& notes = params.notes;
  note_requests(given, notes, 0, team);
  for (int32_t level = 0; level < params.levels; ++level) {
    auto* groups =
        reinterpret_cast<Request*>(reinterpret_cast<char*>(params.first_groups) + level * params.part_bytes);
    team.for_each(params.groups, [&](int32_t group) { groups[group] = share_prefix(params, level, group); });
    team.sync();
  }
  team.for_each(given.batch, [&](int32_t index) {
    Request request = notes.requests[index];
    request.first_key =
        greater(request.first_key, lesser(notes.counts[index], request.kv_len - request.q_len));
    params.own_requests[index] = request;
  });
  team.for_each(given.batch > 0 ? given.shape.max_tokens : 0, [&](int32_t token) {
    const Request& request =
        notes.requests[lesser(request_of(notes.requests, given.batch, token), given.batch - 1)];
    const bool sees =
        request.kv_len != kNone && token >= request.q_begin && token < request.q_begin + request.q_len;
    notes.views[token] = sees ? dense_view(given.shape, request, token - request.q_begin) : TokenView{};
  });
}

// One row of a sparse pattern. A few lanes share the work on it.
class BlockRow {
 public:
  // Row `params.rows` stands for the tokens that the pattern has no rows for.
  KERNRT_HD BlockRow(const SparseParams& params, int32_t row) : params_(params), row_(row) {
    const Notes& notes = params.notes;
    const int32_t batch = params.given.batch, end_token = first_token(notes, batch);
    const int32_t index = first_where(batch, [&](int32_t at) { return notes.counts[at] > row; }) - 1;
    whole_ = index < 0 ? Request{} : notes.requests[index];
    const int64_t before = index < 0 ? 0 : int64_t{row - notes.counts[index]} * params.block_tokens;
    if (before >= whole_.q_len) {
      q_begin_ = end_token;
      return;
    }
    q_begin_ = whole_.q_begin + static_cast<int32_t>(before);
    q_len_ = row == params.rows ? greater(0, end_token - q_begin_)
                                : lesser(params.block_tokens, whole_.q_begin + whole_.q_len - q_begin_);
    if (row == params.rows) return;
    const int64_t begin = params.indptr[row], end = params.indptr[row + 1];
    if (whole_.kv_len == kNone || begin < 0 || end < begin || end > params.blocks) return;
    first_block_ = static_cast<int32_t>(begin);
    blocks_ = static_cast<int32_t>(end - begin);
  }

  // Copies a lane's share of the columns, and tells whether they ascend within the request.
  KERNRT_HD bool keep_blocks(int32_t lane, int32_t lanes) const {
    bool sound = blocks_ != kNone;
    for (int32_t at = lane; at < blocks_; at += lanes) {
      const int64_t column = column_at(at);
      sound &= column > (at == 0 ? -1 : column_at(at - 1)) && column >= 0 &&
               column < ceil_div<int64_t>(whole_.kv_len, params_.block_keys);
      params_.notes.blocks[first_block_ + at] = static_cast<int32_t>(column);
    }
    return sound;
  }

  KERNRT_HD void write(bool sound, int32_t lane, int32_t lanes) const {
    for (int32_t token = lane; sound && token < q_len_; token += lanes)
      params_.notes.views[q_begin_ + token] = view_of(token);
    if (lane != 0) return;
    Request request{q_begin_, q_len_, q_len_ > 0 ? kNone : 0, whole_.packed_begin, 0, whole_.index};
    if (sound) {
      request.first_key = view_of(0).keys.begin;
      request.kv_len = view_of(q_len_ - 1).keys.end;
    }
    params_.row_requests[row_] = request;
  }

 private:
  KERNRT_HD int64_t column_at(int32_t at) const { return params_.indices[first_block_ + at]; }

  // How many of the row's keys lie before a position.
  KERNRT_HD int32_t keys_before(int32_t position) const {
    const int32_t size = params_.block_keys, column = position / size;
    const int32_t at = first_where(blocks_, [&](int32_t block) { return column_at(block) >= column; });
    return at * size + (at < blocks_ && column_at(at) == column ? position % size : 0);
  }

  KERNRT_HD TokenView view_of(int32_t token) const {
    TokenView view = dense_view(params_.given.shape, whole_, q_begin_ - whole_.q_begin + token);
    view.keys = {keys_before(view.keys.begin), keys_before(view.keys.end)};
    view.first_block = first_block_;
    return view;
  }

  const SparseParams& params_;
  int32_t row_;
  Request whole_;
  int32_t q_begin_, q_len_ = 0, first_block_ = 0, blocks_ = kNone;
};

}  // namespace kernrt::attention
