"""Attention at the sizes of real serving, checked on the device. The CPU runs it with small ones."""

import numpy as np
import pytest

from attention_batches import E4M3, E5M2, HEAD_DIMS
from attention_bounds import Arithmetic, error_bounds
from backends import BACKENDS, on
from reference.attention import attention

torch = pytest.importorskip("torch")

from torch_batches import TorchBatch  # noqa: E402

SEEDS = [
    pytest.param(backend, seed, id=f"{backend.name}-{seed}")
    for backend in BACKENDS
    if backend.framework == "torch"
    for seed in range(300 if backend.on_gpu else 20)
]


def random_batch(backend, seed):
    """A batch, and the arguments of its `plan`."""
    rng = np.random.default_rng(seed)
    # The elements of q and of k are limited, so that many processes can share a GPU.
    longest, q_elements, k_elements = (40_000, 2**24, 2**25) if backend.on_gpu else (1200, 2**18, 2**20)

    def one_of(*choices):
        return choices[rng.integers(len(choices))]

    def lengths(count, most):
        """From 0 to `most`: half evenly spread, and half with every order of magnitude as likely."""
        skewed = np.exp(rng.uniform(0, np.log(most + 2), count)).astype(int) - 1
        return np.where(rng.random(count) < 0.5, skewed, rng.integers(0, most + 1, count))

    kv_heads, group = one_of(1, 1, 2, 3, 4, 8), one_of(1, 1, 2, 4, 4, 5, 7, 8, 16, 33)
    head_dim, head_dim_v = one_of(*HEAD_DIMS)
    page_size = one_of(1, 8, 16, 16, 64, 256, 8 * int(rng.integers(1, 33)), int(rng.integers(1, 257)))
    most_keys, most_tokens = k_elements // (kv_heads * head_dim), q_elements // (kv_heads * group * head_dim)
    count = one_of(1, 1, 2, 3, 5, 8, 16, 48)
    kv_lens = lengths(count, min(most_keys, one_of(100, 512, longest // 10, longest, longest)))
    if one_of(False, False, False, True):
        kv_lens = np.minimum(-(-kv_lens // 16) * 16, longest)  # ends on a TMA box
    # Half are chunks, which may outnumber their keys, and half are whole prompts.
    prompts = np.minimum(np.where(rng.random(count) < 0.5, lengths(count, 600), kv_lens), most_tokens)
    qo_lens = one_of(None, lengths(count, 8), prompts, *[np.where(rng.random(count) < 0.3, prompts, 1)] * 2)
    fits = np.cumsum(kv_lens + page_size) <= most_keys
    if qo_lens is not None:
        fits &= np.cumsum(qo_lens) <= most_tokens
    count = max(1, fits.sum())
    batch = TorchBatch(
        backend,
        kv_lens[:count],
        None if qo_lens is None else qo_lens[:count],
        heads=(kv_heads * group, kv_heads),
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dtype=one_of("float16", "bfloat16"),
        causal=one_of(False, True, True),
        # With a large scale a few keys decide a row, so a lost one shows even in a long context.
        sm_scale=one_of(None, 4 * head_dim**-0.5),
        form=one_of("rows", "csr", "packed"),
        page_size=page_size,
        layout=one_of("NHD", "HND"),
        padding=one_of(0, 0, 5),
        seed=seed,
    )
    tuning = one_of({}, {}, {}, {}, {"portable": 1}, {"sm_bytes_per_ns": -1}, {"sm_bytes_per_ns": 1000})
    return batch, {"promises": one_of(False, True), **tuning}


def run_in_dirty_memory(backend, batch, inputs, planning, byte):
    """The workspace, the scratch and the outputs all begin full of `byte`."""
    new_empty, allocated = torch.Tensor.new_empty, []

    def new_dirty(*args, **options):
        tensor = new_empty(*args, **options)
        tensor.view(torch.uint8).fill_(byte)
        allocated.append(tensor)
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_dirty)
        out, lse = batch.plan(backend, **planning).run(**inputs, return_lse=True)
    assert any(tensor is out for tensor in allocated), "the adapter no longer allocates with new_empty"
    return out, lse


@pytest.mark.parametrize(("backend", "seed"), SEEDS)
def test_random_batches_are_right_and_repeatable(backend, seed):
    batch, planning = random_batch(backend, seed)
    inputs = batch.inputs()
    # NaN in every float, and then a large number.
    first, second = (run_in_dirty_memory(backend, batch, inputs, planning, byte) for byte in (0xFF, 0x7B))
    batch.check_sample(*first)
    for one, other in zip(first, second, strict=True):
        assert torch.equal(one.view(torch.uint8), other.view(torch.uint8)), f"{batch} with {planning}"


@on(framework="torch")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_error_is_within_twice_that_of_pytorch(backend, dtype, head_dim, kind):
    kv_lens = np.array([1024, 300] if kind == "prefill" else [16384, 2000, 100]) // (
        1 if backend.on_gpu else 8
    )
    heads, qo_lens = ((8, 2), kv_lens) if kind == "prefill" else ((32, 4), None)
    batch = TorchBatch(backend, kv_lens, qo_lens, heads=heads, head_dim=head_dim, dtype=dtype)
    out = batch.plan(backend).run(**batch.inputs())
    for request, rows in enumerate(map(batch.rows_of, range(len(kv_lens)))):
        arrays = batch.q[rows], batch.keys[request], batch.values[request]
        # Not the math backend, which computes in fp32 throughout.
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            peer = torch.nn.functional.scaled_dot_product_attention(
                *(array.transpose(0, 1)[None] for array in arrays),
                is_causal=kind == "prefill",
                enable_gqa=True,
            )
        (exact, _), _ = batch.expected(request, np.arange(rows.start, rows.stop))
        ours, theirs = out[rows] - exact, peer[0].transpose(0, 1) - exact
        assert ours.square().mean().sqrt().item() <= 2 * theirs.square().mean().sqrt().item()
        assert ours.abs().max().item() <= 2 * theirs.abs().max().item()


# kv_lens and qo_lens
LARGE = {
    "decode": ([32768, 9000, 1024, 1025, *range(100, 3000, 200)], None),
    "verification": ([20000, 4096, 4099, 700, 8], [4, 8, 3, 1, 8]),
    "prefill": ([8192, 3001], [8192, 3001]),
    "mixed": ([32768, 5000, 2000, 16000, 900], [1024, 1, 2000, 1, 3]),
}
LARGE_OPTIONS = {
    "window": {"window_left": 1023},
    "narrow window": {"window_left": 127, "head_dim": 64, "heads": (16, 2)},
    "e4m3 cache": {"kv_dtype": E4M3},
    "e5m2 cache": {"kv_dtype": E5M2, "dtype": "float16", "head_dim": 256, "heads": (4, 1)},
    "all FP8": {"dtype": E4M3},
    "all FP8, packed and full": {"dtype": E4M3, "form": "packed", "causal": False},
    "all FP8 in a window": {"dtype": E4M3, "window_left": 2000, "head_dim": 64, "page_size": 64},
}


def verify_sample(backend, batch, **planning):
    results = run_in_dirty_memory(backend, batch, batch.inputs(), planning, 0xFF)
    batch.check_sample(*results, portable=planning.get("portable"))


@on(framework="torch")
@pytest.mark.parametrize("kind", LARGE)
@pytest.mark.parametrize("name", LARGE_OPTIONS)
def test_windows_and_fp8(backend, kind, name):
    shrink = 1 if backend.on_gpu else 32
    lengths = [each and -(-np.array(each) // shrink) for each in LARGE[kind]]
    options = dict(LARGE_OPTIONS[name])
    if "window_left" in options:
        options["window_left"] //= shrink
    # Large enough that a few keys decide a row.
    batch = TorchBatch(backend, *lengths, sm_scale=0.2, **options).with_scales()
    for portable in range(1 + (backend.on_gpu and kind in ("prefill", "mixed"))):
        verify_sample(backend, batch, promises=kind == "verification", portable=portable)


@on(framework="torch")
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("options", [{}, {"kv_dtype": E4M3}, {"dtype": E4M3}, {"window_left": 3000}], ids=str)
def test_many_requests_on_long_prefixes(backend, rng, tokens, options):
    common, by_group = (8192, [9000, 8192, 12001]) if backend.on_gpu else (128, [150, 128, 201])
    kv_lens = np.repeat(by_group, [20, 3, 17]) + rng.integers(tokens, 200, 40)
    batch = TorchBatch(backend, kv_lens, [tokens] * 40, heads=(4, 1), sm_scale=0.2, **options)
    batch.with_prefixes([[0, 40, 40, 40], [0, 20, 23, 40]], [[common, 0, 0], by_group])
    verify_sample(backend, batch.with_scales(), promises=True)


@on(framework="torch", gpu=False)
@pytest.mark.parametrize("options", [{"causal": False}, {}, {"window_left": 9}], ids=str)
@pytest.mark.parametrize(
    "arithmetic",
    [Arithmetic("float16", False), Arithmetic("float16", True), Arithmetic("bfloat16", True, True, True)],
    ids=["CPU", "GPU", "FP8 and prefixes"],
)
def test_the_pytorch_reference_is_the_numpy_one(backend, options, arithmetic):
    sizes = {"heads": (6, 2), "head_dim": 192, "head_dim_v": 128}
    batch = TorchBatch(backend, [70], [75], dtype="float16", **sizes, **options).with_scales()
    results, bounds = batch.expected(0, np.arange(75), arithmetic)
    arrays = list(map(backend.numpy, (batch.q, batch.keys[0], batch.values[0])))
    for got, expected in zip(results, attention(*arrays, **batch.options_of(0)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)
    for got, expected in zip(bounds, error_bounds(*arrays, arithmetic, **batch.options_of(0)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-12)
