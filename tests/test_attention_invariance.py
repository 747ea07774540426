"""batch_invariant=True: a token's bits depend on its query and its keys, and on nothing else."""

from itertools import pairwise

import pytest

import kernrt
from attention_batches import E4M3, E5M2, Batch, moved
from attention_paths import assert_same_bits, each_gpu_kernel, each_kernel, each_path


class Prompt:
    """The last `tokens` of a causal request, whose results in one call every other way must repeat."""

    make_batch = Batch

    def __init__(self, kernels, keys, tokens, head_values=False, **options):
        # With float16 and peaked weights, another order of sums shows in many of the outputs.
        self.options = {
            "heads": (4, 1),
            "dtype": "float16",
            "sm_scale": 0.2,
            "batch_invariant": True,
        } | options
        self.kernels, self.whole = kernels, self.make_batch([keys], [tokens], **self.options)
        if head_values:
            self.whole.with_sinks().with_scales()
        self.results = kernels.run(self.whole)

    def check(self):
        self.whole.check(self.kernels.backend, *self.results)
        return self

    def assert_repeated(self, chunks, before=(), after=(), planning=None, **placement):
        """`chunks` are ranges of its tokens. Each is a request, among others given as (keys, queries)."""
        past = self.whole.kv_lens[0] - self.whole.qo_lens[0]
        lengths = [*before, *((past + end, end - start) for start, end in chunks), *after]
        kv_lens, qo_lens = zip(*lengths, strict=True)
        batch = self.make_batch(
            kv_lens, None if set(qo_lens) == {1} else qo_lens, seed=1, **self.options | placement
        )
        batch.head_values = self.whole.head_values
        for request, (start, end) in enumerate(chunks, len(before)):
            batch.q[batch.rows_of(request)] = self.whole.q[start:end]
            batch.keys[request] = self.whole.keys[0][: past + end]
            batch.values[request] = self.whole.values[0][: past + end]
        results = self.kernels.run(batch, **planning or {})
        for request, (start, end) in enumerate(chunks, len(before)):
            assert_same_bits(
                [each[batch.rows_of(request)] for each in results],
                [each[start:end] for each in self.results],
                f"tokens {start} to {end} in {batch}",
            )


def decodes(*tokens):
    return [(token, token + 1) for token in tokens]


def others(rng, count, most_keys=200):
    return [(keys, 1) for keys in rng.integers(0, most_keys, count)]


@each_path
def test_the_results_are_right(kernels, path):
    path.verify(kernels, path.batch(batch_invariant=True, padding=2))
    path.verify(kernels, path.batch(batch_invariant=True, causal=False, head_dim=64, form="packed"))


@each_kernel
def test_a_chunk_and_a_decode_alone_and_among_63_decodes(kernels, rng):
    prompt = Prompt(kernels, 4096, 300, heads=(8, 2), dtype="bfloat16", sm_scale=None)
    prompt.assert_repeated([(0, 300)], others(rng, 40), others(rng, 23))
    prompt.assert_repeated(decodes(299))
    prompt.assert_repeated(decodes(299), others(rng, 40), others(rng, 23))


OPTIONS = {
    "plain": {},
    "bfloat16": {"dtype": "bfloat16"},
    "window": {"window_left": 300},
    "narrow window": {"window_left": 17},
    "soft cap": {"soft_cap": 5.0, "head_dim": 256},
    "alibi": {"alibi": True},
    "rope": {"rope_theta": 1e4},
    "sinks and scales": {"head_values": True, "heads": (8, 2), "head_dim": 64},
    "e5m2 cache": {"kv_dtype": E5M2},
    "all FP8": {"dtype": E4M3, "out_dtype": "float16", "head_values": True},
    "no group": {"heads": (2, 2), "head_dim": 80},
    "group of 7": {"heads": (7, 1), "head_dim": 192, "head_dim_v": 128},
    "group of 20": {"heads": (20, 1), "head_dim": 64},
    "head size 512": {"heads": (2, 1), "head_dim": 512},
}


@each_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_any_chunks_and_decodes(kernels, rng, name):
    prompt = Prompt(kernels, 1100, 150, **OPTIONS[name]).check()
    prompt.assert_repeated(list(pairwise([0, 1, 4, 12, 45, 74, 75, 150])), after=[(500, 40)])
    prompt.assert_repeated([(70, 78), (141, 146)], others(rng, 3), planning={"promises": True})
    prompt.assert_repeated(decodes(0, 73, 74, 75, 149), others(rng, 20))
    prompt.assert_repeated(decodes(100), planning={"promises": True})


@each_kernel
def test_a_prompt_from_its_first_token(kernels):
    prompt = Prompt(kernels, 300, 300, head_dim=64).check()
    prompt.assert_repeated(decodes(*range(300)))
    prompt.assert_repeated(list(pairwise(range(0, 301, 20))), planning={"promises": True})


@each_kernel
@pytest.mark.parametrize(
    "options", [{}, {"window_left": 5000, "head_values": True}, {"kv_dtype": E4M3}], ids=str
)
@pytest.mark.parametrize("keys", [10_250, 33_000])
def test_long_contexts(kernels, rng, options, keys):
    prompt = Prompt(kernels, keys, 20, head_dim=64, **options).check()
    prompt.assert_repeated(decodes(19))
    prompt.assert_repeated(decodes(9, 10), others(rng, 30), [(3000, 1)], planning={"promises": True})
    prompt.assert_repeated([(0, 3), (3, 20)], [(700, 300)], others(rng, 5))


@each_kernel
@pytest.mark.parametrize(
    "placement",
    [
        {"page_size": 1},
        {"page_size": 5, "form": "csr"},
        {"page_size": 256, "layout": "HND"},
        {"form": "packed", "padding": 7},
    ],
    ids=str,
)
def test_any_form_of_cache(kernels, placement):
    prompt = Prompt(kernels, 1300, 60)
    prompt.assert_repeated([(0, 50), (50, 59), (59, 60)], [(33, 2)], **placement)
    prompt.assert_repeated(decodes(7, 59), [(33, 1)], **placement)


@each_kernel
@pytest.mark.parametrize("tuning", [{"ctas": 1}, {"ctas": 7}, {"sm_bytes_per_ns": 1000}], ids=str)
def test_any_number_of_ctas(kernels, tuning):
    prompt = Prompt(kernels, 2500, 60, heads=(8, 2))
    prompt.assert_repeated([(0, 59), (59, 60)], planning=tuning)
    prompt.assert_repeated(decodes(7, 59), planning=tuning)


@each_kernel
def test_a_neighbour_whose_scores_leap(kernels):
    """A kernel that rescales a whole tile when one row needs it would change the bits of the others."""
    prompt = Prompt(kernels, 700, 40)
    prompt.whole.q[::5, 0, 0] = 30
    prompt.whole.keys[0][[200, 450, 690], 0, 0] = [5, 12, 20]
    prompt.results = kernels.run(prompt.whole)
    prompt.check().assert_repeated(decodes(*range(40)))
    prompt.assert_repeated([(1, 5), (6, 40)])


@each_kernel
def test_queries_that_are_not_causal(kernels):
    batch = Batch([900, 900, 900], [70, 1, 6], causal=False, batch_invariant=True, dtype="float16")
    batch.keys, batch.values = batch.keys[:1] * 3, batch.values[:1] * 3
    batch.q[70:] = batch.q[30:37]
    results = kernels.run(batch)
    assert_same_bits([each[70:] for each in results], [each[30:37] for each in results])


@pytest.mark.parametrize("tokens", [1, 40])
def test_with_and_without_a_plan(backend, tokens):
    batch = Batch([3000], [tokens], heads=(4, 1), form="packed", batch_invariant=True, dtype="float16")
    unplanned = kernrt.attention(**moved(backend, batch.unplanned()), return_lse=True)
    assert_same_bits(map(backend.float64, unplanned), batch.run(backend))


@each_gpu_kernel
@pytest.mark.sanitizer
def test_invariance_in_a_small_batch(kernels):
    Prompt(kernels, 2100, 12, head_dim=64).check().assert_repeated([(0, 9), (9, 11), (11, 12)], [(0, 1)])


@each_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_tokens_around_the_edges_of_segments(kernels, rng, name):
    """On a GPU a whole tile folds its segments itself, and a cut one leaves that to the merge."""
    # A multiple of most kernels' segments, and beyond the first of all.
    edge = 6144 if OPTIONS[name].get("head_dim", 128) < 256 else 5120
    prompt = Prompt(kernels, edge + 10, 40, **OPTIONS[name]).check()
    for planning in ({"ctas": 1}, {"ctas": 3}, {"promises": True}):
        prompt.assert_repeated([(0, 29), (29, 31), (31, 40)], planning=planning)
        prompt.assert_repeated(decodes(29, 30, 39), others(rng, 3), planning=planning)


@each_gpu_kernel
def test_tiles_that_find_no_room_to_be_cut(kernels):
    prompt = Prompt(kernels, 120_000, 160, head_dim=64)
    prompt.assert_repeated([(0, 160)] * 2)
    prompt.assert_repeated(decodes(0, 159))


@each_gpu_kernel
@pytest.mark.sanitizer
def test_segments_in_a_small_batch(kernels):
    prompt = Prompt(kernels, 4200, 6).check()
    prompt.assert_repeated([(0, 5), (5, 6)], planning={"ctas": 1})
