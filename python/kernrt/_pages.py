"""Positions, slots and lengths from page tables, found on the arrays' device."""

from kernrt._op import OPS, Array, Fresh, call, host_integer, shape_of

_LOCATE_TOKENS = OPS["locate_tokens"]
_KV_LENS_FROM_PAGES = OPS["kv_lens_from_pages"]


def locate_tokens(
    kv_lens: Array,
    page_table: Array,
    *,
    page_size: int,
    qo_indptr: Array | None = None,
    page_indptr: Array | None = None,
    max_tokens: int | None = None,
    out: tuple[Array, Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Return `(requests, positions, slots)` of each new token, as `rope` and `append_kv` take them.

    Token `t` of a request's `q_len` new ones has the position `kv_len - q_len + t`. Rows beyond the last
    request, and tokens whose position would be negative, are padding: -1 in all three.

    Args:
        kv_lens: `[batch]`, with the new tokens. Like every array here, int32 or int64.
        page_table: `[batch, max_pages]`, or `[entries]` with `page_indptr`. Only the entries that new tokens
            lie on are read.
        page_size: The tokens on a page.
        qo_indptr: `[batch + 1]`, where each request's new tokens begin. Without it, each has one.
        page_indptr: `[batch + 1]`, where each request's entries begin.
        max_tokens: The length of the results, `batch` by default. With `qo_indptr`, it or `out` is needed.
        out: Three arrays to write. Without it the results are int32.
    """
    if max_tokens is not None:
        max_tokens = host_integer("locate_tokens", "max_tokens", max_tokens)
        if not 0 <= max_tokens < 2**31:
            raise ValueError(f"locate_tokens: max_tokens is {max_tokens}, expected 0 to {2**31 - 1}")
    if out is None:
        if max_tokens is None and qo_indptr is not None:
            raise ValueError("locate_tokens: max_tokens is missing, expected it or out with qo_indptr")
        fresh = Fresh(shape_of(kv_lens) if max_tokens is None else (max_tokens,), "int32")
        out = fresh, fresh, fresh
    elif not isinstance(out, (tuple, list)) or len(out) != 3:
        got = f"{len(out)} items" if isinstance(out, (tuple, list)) else f"type {type(out).__name__}"
        raise TypeError(f"locate_tokens: out has {got}, expected a tuple (requests, positions, slots)")
    elif max_tokens is not None and shape_of(out[0]) != (max_tokens,):
        raise ValueError(
            f"locate_tokens: out has shape {list(shape_of(out[0]))}, expected [max_tokens] = [{max_tokens}]"
        )
    requests, positions, slots = call(
        _LOCATE_TOKENS, kv_lens, page_table, qo_indptr, page_indptr, *out, page_size
    )
    return requests, positions, slots


def kv_lens_from_pages(
    page_indptr: Array, last_page_len: Array, *, page_size: int, out: Array | None = None
) -> Array:
    """Return each request's length, `(pages - 1) * page_size + last_page_len`, or 0 if it has no pages.

    Args:
        page_indptr: `[batch + 1]`, where each request's pages begin. Like every array here, int32 or int64.
        last_page_len: `[batch]`, from 1 to `page_size`. A request with no pages may hold anything.
        page_size: The tokens on a page.
        out: Where to write the result, which is otherwise int32. It may be `last_page_len`.
    """
    if out is None:
        out = Fresh(shape_of(last_page_len), "int32")
    return call(_KV_LENS_FROM_PAGES, page_indptr, last_page_len, out, page_size)[0]
