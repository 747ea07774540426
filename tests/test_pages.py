import itertools

import numpy as np
import pytest

import fresh_process
import kernrt
from backends import BACKENDS, on
from reference import pages as reference
from row_checks import Padded

INT32_MAX = 2**31 - 1


def indptr(lengths):
    return np.cumsum([0, *lengths])


def on_backend(backend, arguments, dtypes=(np.int32,)):
    """Lists and arrays become the backend's arrays, of the dtypes in turn."""
    dtypes = itertools.cycle(dtypes)
    return {
        name: backend.array(np.array(value, next(dtypes))) if isinstance(value, (list, np.ndarray)) else value
        for name, value in arguments.items()
    }


def problem(rng, kv_lens, q_lens, page_size, flat, padding=0):
    """The arguments and the result. An entry that no new token lies on holds a page that would be refused."""
    counts = [-(-kv_len // page_size) for kv_len in kv_lens]
    pages = np.split(rng.permutation(sum(counts)), indptr(counts)[1:-1])[: len(counts)]
    each = [1] * len(kv_lens) if q_lens is None else q_lens
    for row, kv_len, q_len in zip(pages, kv_lens, each, strict=True):
        row[: max(kv_len - q_len, 0) // page_size if q_len else None] = -9
    arguments = {"kv_lens": kv_lens, "page_size": page_size}
    if q_lens is not None:
        arguments["qo_indptr"] = indptr(q_lens)
    if q_lens is not None or padding:
        arguments["max_tokens"] = sum(each) + padding
    if flat:
        arguments |= {"page_table": np.concatenate([[-9] * 3, *pages]), "page_indptr": 3 + indptr(counts)}
    else:
        arguments["page_table"] = table = np.full((len(kv_lens) + 1, max(counts, default=0)), -9)
        for at, row in enumerate(pages):
            table[at, : len(row)] = row
    return arguments, reference.locate_tokens(kv_lens, each, pages, page_size, sum(each) + padding)


def located(backend, arguments, dtypes=(np.int32,)):
    results = [backend.numpy(each) for each in kernrt.locate_tokens(**on_backend(backend, arguments, dtypes))]
    assert [result.dtype for result in results] == [np.int32] * 3
    return np.stack(results)


def test_an_example(backend):
    arguments = {"kv_lens": [5, 2], "page_table": [[7, 3], [1, -1]], "qo_indptr": [0, 3, 4]}
    assert located(backend, arguments | {"page_size": 4, "max_tokens": 5}).tolist() == [
        [0, 0, 0, 1, -1],
        [2, 3, 4, 1, -1],
        [30, 31, 12, 5, -1],
    ]


@pytest.mark.sanitizer
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("kv_lens", "q_lens", "page_size", "padding"),
    [
        ([1, 16, 17, 0, 900], None, 16, 0),
        ([3, 0, 8], None, 1, 4),
        ([40, 700, 9, 0, 33, 2, 6], [0, 600, 0, 2, 1, 5, 0], 7, 300),
        ([12], [12], 256, 0),
        ([5, 6], [0, 0], 4, 0),
        ([0, 0], None, 4, 0),
        ([], None, 4, 0),
        ([], [], 4, 3),
    ],
)
def test_locate_tokens(backend, rng, kv_lens, q_lens, page_size, padding, flat):
    arguments, expected = problem(rng, kv_lens, q_lens, page_size, flat, padding)
    for dtypes in itertools.permutations([np.int32, np.int64]):
        np.testing.assert_array_equal(located(backend, arguments, dtypes), expected)


def test_more_tokens_than_a_gpu_has_threads_for(backend, rng):
    kv_lens, q_lens = (rng.integers(0, high, 3001).tolist() for high in (300, 80))
    arguments, expected = problem(rng, kv_lens, q_lens, 16, flat=True, padding=77)
    np.testing.assert_array_equal(located(backend, arguments), expected)


@pytest.mark.parametrize("dtypes", [(np.int32, np.int64, np.int64), (np.int64, np.int32, np.int32)])
def test_out_gives_the_length(backend, rng, dtypes):
    arguments, expected = problem(rng, [9, 30], [2, 11], 4, flat=False, padding=2)
    del arguments["max_tokens"]
    out = tuple(backend.array(np.full(15, 7, dtype)) for dtype in dtypes)
    results = kernrt.locate_tokens(**on_backend(backend, arguments), out=out)
    np.testing.assert_array_equal([backend.numpy(result) for result in results], expected)
    assert [result is given for result, given in zip(results, out, strict=True)] == [
        backend.updates_in_place
    ] * 3


def strided(backend, values):
    """A view in which no axis has stride 1, and its surroundings."""
    padded = Padded(backend, np.asarray(values)[..., None])
    return padded.view[..., 0], padded


@on(views=True)
@pytest.mark.parametrize("flat", [False, True])
def test_any_strides(backend, rng, flat):
    arguments, expected = problem(rng, [9, 30, 4], [2, 11, 4], 4, flat, padding=2)
    arguments = {
        name: strided(backend, value)[0] if np.ndim(value) else value for name, value in arguments.items()
    }
    views, surroundings = zip(
        *(strided(backend, np.zeros(19, dtype)) for dtype in ("i4", "i8", "i4")), strict=True
    )
    kernrt.locate_tokens(**arguments, out=views)
    np.testing.assert_array_equal([padded.read()[:, 0] for padded in surroundings], expected)


def test_the_results_serve_append_kv(backend):
    arguments = {"kv_lens": [3, 0, 1], "page_table": [[2, 0], [-1, -1], [1, -1]], "qo_indptr": [0, 2, 3, 4]}
    _, _, slots = kernrt.locate_tokens(**on_backend(backend, arguments), page_size=2, max_tokens=5)
    k = backend.array(np.arange(1, 6, dtype=np.float32).reshape(5, 1, 1))
    caches = [backend.array(np.zeros((3, 2, 1, 1), np.float32)) for _ in range(2)]
    assert backend.numpy(kernrt.append_kv(k, k, *caches, slots)[0]).ravel().tolist() == [2, 0, 4, 0, 0, 1]


# Three requests of two new tokens. Each fault: what differs, the message, and the tokens that a GPU gives -1.
SOUND = {
    "kv_lens": [2, 5, 4],
    "page_table": [[1, 9], [2, 3], [4, 9]],
    "qo_indptr": [0, 2, 4, 6],
    "page_size": 4,
    "max_tokens": 6,
}
SOUND_RESULT = [[0, 0, 1, 1, 2, 2], [0, 1, 3, 4, 2, 3], [4, 5, 11, 12, 18, 19]]
FLAT = {"page_table": [1, 2, 3, 4]}
LOCATE_FAULTS = [
    ({"kv_lens": [2, -1, 4]}, r"kv_lens\[1\] is -1, expected 0 or more", [2, 3]),
    ({"kv_lens": [2, 9, 4]}, r"page_table has 2 entries a row, expected at least 3 for kv_lens\[1\]", [2, 3]),
    ({"kv_lens": [2, 5, INT32_MAX]}, "page_table has 2 entries a row", [4, 5]),
    ({"page_table": [[1, 9], [2, -1], [4, 9]]}, "page_table holds -1 for position 4 of request 1", [3]),
    ({"page_table": [[1, 9], [2**29, 3], [4, 9]]}, "page_table holds .* whose slot fits in int32", [2]),
    (FLAT | {"page_indptr": [0, 1, 3, 3]}, "page_indptr gives request 2 entries 3 to 3", [4, 5]),
    (FLAT | {"page_indptr": [0, 1, 3, 2]}, "page_indptr gives request 2 entries 3 to 2", [4, 5]),
    (FLAT | {"page_indptr": [0, 1, 3, 5]}, "page_indptr gives request 2 entries 3 to 5", [4, 5]),
    (FLAT | {"page_indptr": [-(2**31), 1, 3, 4]}, "page_indptr gives request 0 entries -2147483648", [0, 1]),
    ({"qo_indptr": [1, 2, 4, 6]}, r"qo_indptr\[0\] is 1, expected 0", range(6)),
    ({"qo_indptr": [0, 4, 2, 6]}, r"qo_indptr\[2\] is 2, expected 4 to max_tokens = 6", range(6)),
    ({"qo_indptr": [0, 2, 4, 7]}, r"qo_indptr\[3\] is 7, expected 4 to max_tokens = 6", range(6)),
]
SOUND_LENGTHS = {"page_indptr": [0, 1, 3, 4], "last_page_len": [2, 1, 4], "page_size": 4}
LENGTH_FAULTS = [
    ({"last_page_len": [2, 0, 4]}, r"last_page_len\[1\] is 0, expected 1 to page_size = 4", [2, -1, 4]),
    ({"last_page_len": [2, 1, 5]}, r"last_page_len\[2\] is 5, expected 1 to page_size = 4", [2, 5, -1]),
    ({"page_indptr": [0, 1, 3, 2]}, "page_indptr gives request 2 entries 3 to 2", [2, 5, -1]),
    ({"page_indptr": [-1, 1, 3, 4]}, "page_indptr gives request 0 entries -1 to 1", [-1, 5, 4]),
    ({"page_indptr": [0, 1, 3, 3 + 2**29]}, "page_indptr gives request 2 .* fits in int32", [2, 5, -1]),
]


def lengths(backend, arguments, dtypes=(np.int32,), out=None):
    out = None if out is None else backend.array(out)
    return backend.numpy(kernrt.kv_lens_from_pages(**on_backend(backend, arguments, dtypes), out=out))


def assert_all_raise(backend):
    for changes, message, _ in LOCATE_FAULTS:
        with backend.raises_for_bad_values(f"locate_tokens: {message}"):
            located(backend, SOUND | changes)
    for changes, message, _ in LENGTH_FAULTS:
        with backend.raises_for_bad_values(f"kv_lens_from_pages: {message}"):
            lengths(backend, SOUND_LENGTHS | changes)
    assert located(backend, SOUND).tolist() == SOUND_RESULT
    assert lengths(backend, SOUND_LENGTHS).tolist() == [2, 5, 4]


@on(gpu=False)
def test_the_cpu_raises_for_bad_values(backend):
    assert_all_raise(backend)


def assert_gpus_raise():
    for backend in BACKENDS:
        if backend.on_gpu:
            assert_all_raise(backend)


@pytest.mark.skipif(not any(backend.on_gpu for backend in BACKENDS), reason="needs a GPU")
def test_a_gpu_raises_when_asked_to_check():
    # Nothing is checked during a capture, so XLA must make no graphs.
    fresh_process.call(assert_gpus_raise, KERNRT_CHECK="1", XLA_FLAGS="--xla_gpu_enable_command_buffer=")


@on(gpu=True)
@pytest.mark.sanitizer
def test_a_gpu_marks_bad_values(backend):
    for changes, message, tokens in LOCATE_FAULTS:
        expected = np.array(SOUND_RESULT)
        expected[:, tokens] = -1
        np.testing.assert_array_equal(located(backend, SOUND | changes), expected, message)
    for changes, message, expected in LENGTH_FAULTS:
        assert lengths(backend, SOUND_LENGTHS | changes).tolist() == expected, message


@on(views=True)  # JAX would narrow the arrays
@pytest.mark.parametrize(("dtype", "largest"), [(np.int32, INT32_MAX), (np.int64, 2**63 - 1)])
def test_the_largest_slot_and_length(backend, dtype, largest):
    page, offset = divmod(largest, 10)

    def slot(excess):
        out = [backend.array(np.zeros(1, dtype)) for _ in range(3)]
        arguments = {"kv_lens": [offset + 1 + excess], "page_table": [[page]], "page_size": 10}
        return backend.numpy(kernrt.locate_tokens(**on_backend(backend, arguments, [np.int64]), out=out)[2])

    def length(excess):
        arguments = {"page_indptr": [0, page + 1], "last_page_len": [offset + excess], "page_size": 10}
        return lengths(backend, arguments, [np.int64], out=np.zeros(1, dtype))

    for function in (slot, length):
        assert function(0).tolist() == [largest]
        if backend.on_gpu:
            assert function(1).tolist() == [-1]
        else:
            with backend.raises_for_bad_values(f"fits in {dtype.__name__}"):
                function(1)


@on(views=True)
def test_a_position_beyond_32_bits(backend):
    arguments = {"kv_lens": [2**31 + 1], "page_table": [[-1, -1, 0]], "page_size": 2**30}
    out = tuple(backend.array(np.full(1, 7, dtype)) for dtype in (np.int32, np.int64, np.int32))
    kernrt.locate_tokens(**on_backend(backend, arguments, [np.int64]), out=out)
    assert [backend.numpy(each).item() for each in out] == [0, 2**31, 0]
    if backend.on_gpu:
        assert (located(backend, arguments, [np.int64]) == -1).all()
    else:
        with backend.raises_for_bad_values("expected positions that fit in int32"):
            located(backend, arguments, [np.int64])


def test_bad_arguments_to_locate_tokens(backend):
    six, other, five, floats = (
        backend.array(np.zeros(*form)) for form in [(6, "i4"), (6, "i4"), (5, "i4"), (6, "f4")]
    )
    for changes, error, message in [
        ({"page_size": 0}, ValueError, "page_size is 0, expected 1 to 2147483647"),
        ({"page_size": 4.0}, TypeError, "page_size has type float"),
        ({"max_tokens": None}, ValueError, "max_tokens is missing"),
        ({"max_tokens": -1}, ValueError, "max_tokens is -1, expected 0 to"),
        ({"max_tokens": six}, TypeError, "max_tokens has type .*, expected an integer on the host"),
        ({"qo_indptr": None, "max_tokens": 2}, ValueError, "max_tokens, .* is 2, .* each of 3 requests"),
        ({"qo_indptr": [0, 2, 4]}, ValueError, r"qo_indptr has shape \[3\], expected \[batch \+ 1\] = \[4\]"),
        ({"kv_lens": [[2, 5, 4]]}, ValueError, r"kv_lens has shape \[1, 3\], expected \[batch\]"),
        ({"page_table": [[1], [2]]}, ValueError, "page_table has shape .* a row for each of 3 requests"),
        (FLAT, ValueError, r"page_table has shape \[4\], expected \[batch, max_pages\]"),
        ({"page_indptr": [0, 1, 3, 4]}, ValueError, "page_table has shape .* since page_indptr is given"),
        (
            FLAT | {"page_indptr": [0, 1, 3]},
            ValueError,
            r"page_indptr has shape \[3\], .* at least 3 requests",
        ),
        ({"out": six}, TypeError, "out has type .*, expected a tuple"),
        ({"out": (six, other)}, TypeError, "out has 2 items, expected a tuple"),
        ({"out": (five, six, other)}, ValueError, r"out has shape \[5\], expected \[max_tokens\] = \[6\]"),
        ({"out": (six, other, five)}, ValueError, r"slots has shape \[5\], expected that of requests"),
        ({"out": (six, floats, other)}, TypeError, "positions has dtype float32, expected int32 or int64"),
        ({"out": (six, other, None)}, TypeError, "slots is missing"),
        ({"out": (six, other, six)}, ValueError, "requests and slots are both written"),
    ]:
        with pytest.raises(error, match=f"locate_tokens: {message}"):
            located(backend, SOUND | changes)


@on(views=True)
def test_an_output_may_not_replace_what_other_rows_read(backend):
    arguments = on_backend(backend, SOUND | {"qo_indptr": [0, 2, 2, 3], "max_tokens": 3})
    others = [backend.array(np.zeros(3, np.int32)) for _ in range(2)]
    with pytest.raises(ValueError, match="slots is written, and overlaps kv_lens; expected separate memory"):
        kernrt.locate_tokens(**arguments, out=(*others, arguments["kv_lens"]))
    arguments = on_backend(backend, SOUND_LENGTHS)
    with pytest.raises(
        ValueError, match="out is written, and overlaps page_indptr; expected separate memory"
    ):
        kernrt.kv_lens_from_pages(**arguments, out=arguments["page_indptr"][:3])


@pytest.mark.sanitizer
@pytest.mark.parametrize(("batch", "page_size"), [(0, 16), (5, 1), (300, 7), (100_003, 16)])
def test_kv_lens_from_pages(backend, rng, batch, page_size):
    counts = rng.integers(0, 5, batch)
    last = np.where(counts > 0, rng.integers(1, page_size + 1, batch), rng.integers(-99, 99, batch))
    arguments = {"page_indptr": 2 + indptr(counts), "last_page_len": last, "page_size": page_size}
    for dtypes in itertools.permutations([np.int32, np.int64]):
        result = lengths(backend, arguments, dtypes)
        assert result.dtype == np.int32
        np.testing.assert_array_equal(result, reference.kv_lens_from_pages(**arguments))


def test_lengths_in_place(backend):
    arguments = on_backend(backend, SOUND_LENGTHS)
    out = kernrt.kv_lens_from_pages(**arguments, out=arguments["last_page_len"])
    assert backend.numpy(out).tolist() == [2, 5, 4]
    assert (out is arguments["last_page_len"]) == backend.updates_in_place


@on(views=True)
def test_lengths_with_any_strides(backend):
    inputs = (strided(backend, SOUND_LENGTHS[name])[0] for name in ("page_indptr", "last_page_len"))
    out, padded = strided(backend, np.zeros(3, np.int64))
    kernrt.kv_lens_from_pages(*inputs, page_size=4, out=out)
    assert padded.read().ravel().tolist() == [2, 5, 4]


def test_bad_arguments_to_kv_lens_from_pages(backend):
    for changes, error, message in [
        ({"page_size": 2**31}, ValueError, "page_size is 2147483648, expected 1 to 2147483647"),
        ({"page_indptr": [0, 1, 3]}, ValueError, r"page_indptr has shape \[3\], expected .* = \[4\]"),
        ({"last_page_len": [[2, 1, 4]]}, ValueError, r"last_page_len has shape \[1, 3\], expected \[batch\]"),
    ]:
        with pytest.raises(error, match=f"kv_lens_from_pages: {message}"):
            lengths(backend, SOUND_LENGTHS | changes)
    with pytest.raises(ValueError, match=r"out has shape \[2\], expected that of last_page_len, \[3\]"):
        lengths(backend, SOUND_LENGTHS, out=np.zeros(2, np.int32))
    with pytest.raises(TypeError, match="out has dtype int16, expected int32 or int64"):
        lengths(backend, SOUND_LENGTHS, out=np.zeros(3, np.int16))
