#include "ffi/ops/apart.h"
#include "ffi/ops/row_layout.h"
#include "ffi/runtime/export.h"
#include "kernels/pages/params.h"

namespace kernrt::ffi {
namespace {

int32_t checked_page_size(int64_t page_size) {
  require(page_size >= 1 && page_size <= INT32_MAX, "page_size is ", page_size, ", expected 1 to ",
          INT32_MAX);
  return static_cast<int32_t>(page_size);
}

int32_t checked_length(const Tensor& tensor, const char* axes) {
  tensor.expect_ndim(1, axes);
  return count_rows(tensor, 0);
}

pages::IndexOutput output_of(const Tensor& tensor) {
  const IndexArray indices = tensor.indices();
  return {tensor.data(), indices.stride, indices.wide};
}

struct LocateTokens {
  static constexpr const char* kName = "locate_tokens";
  Tensor kv_lens, page_table, qo_indptr, page_indptr, requests, positions, slots;
  int64_t page_size = 0;

  void declare(Declaration& op) const {
    op.doc(
        "Finds each new token's request, position and slot, or -1 for padding. Each array is int32 or "
        "int64.");
    op.input("kv_lens", kv_lens, "[batch], with the new tokens");
    op.input("page_table", page_table, "[batch, max_pages], or [entries] with page_indptr");
    op.input("qo_indptr", qo_indptr,
             "[batch + 1], where each request's tokens begin; without it, each has one")
        .optional();
    op.input("page_indptr", page_indptr, "[batch + 1], where each request's entries begin").optional();
    op.output("requests", requests, "[max_tokens]");
    op.output("positions", positions, "[max_tokens]");
    op.output("slots", slots, "[max_tokens]: page * page_size + offset");
    op.option("page_size", page_size, "the tokens on a page, which must be set");
  }

  void run(Call& call) const {
    const int32_t batch = checked_length(kv_lens, "[batch]");
    check_table(batch);
    const int32_t tokens = checked_length(requests, "[max_tokens]");
    if (qo_indptr) {
      qo_indptr.expect_shape({int64_t{batch} + 1}, "[batch + 1]");
    } else {
      require(tokens >= batch, "max_tokens, the length of the outputs, is ", tokens,
              ", expected at least one for each of ", batch, " requests");
    }
    for (const Tensor* output : {&requests, &positions, &slots}) {
      output->expect_shape_of(requests);
      for (const Tensor* input : {&kv_lens, &page_table, &qo_indptr, &page_indptr})
        expect_apart(call, *output, *input);
    }
    const pages::LocateParams params{
        .tokens = tokens,
        .batch = batch,
        .page_size = checked_page_size(page_size),
        .kv_lens = kv_lens.indices(),
        .qo_indptr = qo_indptr.indices(),
        .page_indptr = page_indptr.indices(),
        .page_table = page_table.indices(),
        .row_stride = page_indptr ? 0 : page_table.stride(0),
        .entries = page_table.size(-1),
        .requests = output_of(requests),
        .positions = output_of(positions),
        .slots = output_of(slots),
    };
    if (call.checks_values()) check_values(call, params);
    call.launch(params);
  }

 private:
  // As in attention, the table may have room for more requests than the batch holds.
  void check_table(int32_t batch) const {
    if (page_indptr) {
      page_table.expect_ndim(1, "[entries], since page_indptr is given");
      require(page_indptr.ndim() == 1 && page_indptr.size(0) > batch, "page_indptr has shape ",
              page_indptr.shape(), ", expected [batch + 1], for at least ", batch, " requests");
    } else {
      page_table.expect_ndim(2, "[batch, max_pages], or [entries] with page_indptr");
      require(page_table.size(0) >= batch, "page_table has shape ", page_table.shape(),
              ", expected a row for each of ", batch, " requests");
    }
  }

  void check_values(Call& call, pages::LocateParams params) const {
    params.kv_lens = call.indices_on_host(kv_lens);
    params.qo_indptr = call.indices_on_host(qo_indptr);
    params.page_indptr = call.indices_on_host(page_indptr);
    params.page_table = call.indices_on_host(page_table);
    if (qo_indptr) {
      require(params.is_sound_qo_indptr(0), "qo_indptr[0] is ", params.qo_indptr[0], ", expected 0");
      for (int64_t index = 1; index <= params.batch; ++index) {
        require(params.is_sound_qo_indptr(index), "qo_indptr[", index, "] is ", params.qo_indptr[index],
                ", expected ", params.qo_indptr[index - 1], " to max_tokens = ", params.tokens);
      }
    }
    for (int32_t token = 0; token < params.tokens; ++token) check_location(params, params.locate(token));
  }

  void check_location(const pages::LocateParams& params, const pages::Location& location) const {
    using enum pages::Location::Status;
    const auto [status, request, position, page, slot] = location;
    if (status == kFound || status == kPadding) return;
    const int64_t kv_len = params.kv_lens[request];
    require(status != kNegativeLength, "kv_lens[", request, "] is ", kv_len, ", expected 0 or more");
    const int64_t needed = (kv_len - 1) / page_size + 1;
    if (page_indptr) {
      require(status != kBadEntries && status != kBeyondTable, "page_indptr gives request ", request,
              " entries ", params.page_indptr[request], " to ", params.page_indptr[request + 1],
              ", expected at least ", needed, " of page_table's ", params.entries, " for kv_lens[", request,
              "] = ", kv_len);
    }
    require(status != kBeyondTable, "page_table has ", params.entries, " entries a row, expected at least ",
            needed, " for kv_lens[", request, "] = ", kv_len);
    require(status != kLargePosition, "kv_lens[", request, "] is ", kv_len,
            ", expected positions that fit in ", TypeName{positions.dtype()});
    require(status != kNegativePage, "page_table holds ", page, " for position ", position, " of request ",
            request, ", expected 0 or more");
    fail(ErrorKind::kValue, "page_table holds ", page, " for position ", position, " of request ", request,
         ", expected a page whose slot fits in ", TypeName{slots.dtype()});
  }
};

struct KvLensFromPages {
  static constexpr const char* kName = "kv_lens_from_pages";
  Tensor page_indptr, last_page_len, out;
  int64_t page_size = 0;

  void declare(Declaration& op) const {
    op.doc(
        "Finds each request's length: (pages - 1) * page_size + last_page_len, or 0 with no pages. Each "
        "array is int32 or int64.");
    op.input("page_indptr", page_indptr, "[batch + 1], where each request's pages begin");
    op.input("last_page_len", last_page_len, "[batch], from 1 to page_size");
    op.output("out", out, "[batch], and may be last_page_len");
    op.option("page_size", page_size, "the tokens on a page, which must be set");
  }

  void run(Call& call) const {
    const int32_t batch = checked_length(last_page_len, "[batch]");
    page_indptr.expect_shape({int64_t{batch} + 1}, "[batch + 1]");
    out.expect_shape_of(last_page_len);
    expect_apart(call, out, page_indptr);
    const pages::LengthParams params{
        .batch = batch,
        .page_size = checked_page_size(page_size),
        .page_indptr = page_indptr.indices(),
        .last_page_len = last_page_len.indices(),
        .kv_lens = output_of(out),
    };
    if (call.checks_values()) check_values(call, params);
    call.launch(params);
  }

 private:
  void check_values(Call& call, pages::LengthParams params) const {
    using enum pages::Length::Status;
    params.page_indptr = call.indices_on_host(page_indptr);
    params.last_page_len = call.indices_on_host(last_page_len);
    for (int32_t request = 0; request < params.batch; ++request) {
      const pages::Length::Status status = params.length_of(request).status;
      const int64_t begin = params.page_indptr[request], end = params.page_indptr[request + 1];
      require(status != kBadEntries, "page_indptr gives request ", request, " entries ", begin, " to ", end,
              ", expected 0 or more, and no decrease");
      require(status != kBadLastPage, "last_page_len[", request, "] is ", params.last_page_len[request],
              ", expected 1 to page_size = ", page_size);
      require(status != kLarge, "page_indptr gives request ", request, " ", end - begin, " pages of ",
              page_size, ", expected a length that fits in ", TypeName{out.dtype()});
    }
  }
};

}  // namespace
}  // namespace kernrt::ffi

KERNRT_EXPORT_OP(locate_tokens, kernrt::ffi::LocateTokens);
KERNRT_EXPORT_OP(kv_lens_from_pages, kernrt::ffi::KvLensFromPages);
