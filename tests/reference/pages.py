import numpy as np


def locate_tokens(kv_lens, q_lens, pages, page_size, max_tokens):
    """Rows of requests, positions and slots. `pages` has a list for each request."""
    located, token = np.full((3, max_tokens), -1), 0
    for request, (kv_len, q_len) in enumerate(zip(kv_lens, q_lens, strict=True)):
        for position in range(kv_len - q_len, kv_len):
            if position >= 0:
                entry, offset = divmod(position, page_size)
                located[:, token] = request, position, pages[request][entry] * page_size + offset
            token += 1
    return located


def kv_lens_from_pages(page_indptr, last_page_len, page_size):
    pages = np.diff(page_indptr.astype(np.int64))
    return np.where(pages > 0, (pages - 1) * page_size + last_page_len, 0)
