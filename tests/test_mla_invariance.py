"""batch_invariant=True: a token's bits depend on its query and its keys, and on nothing else.

A GPU's segments have 1,024 keys. A whole tile folds them itself, and a cut one leaves that to a merge.
"""

from itertools import pairwise

import numpy as np
import pytest

from attention_batches import E4M3, E5M2
from attention_paths import assert_same_bits, each_gpu_kernel, each_kernel
from mla_batches import LatentBatch
from test_attention_invariance import Prompt, decodes, others


class LatentPrompt(Prompt):
    make_batch = LatentBatch

    def __init__(self, kernels, keys, tokens, **options):
        super().__init__(kernels, keys, tokens, **{"heads": 16, "sm_scale": 0.1} | options)


@each_kernel
@pytest.mark.parametrize(
    ("heads", "qo_lens", "options"),
    [(16, None, {}), (128, None, {"kv_dtype": E4M3, "kv_scale": 0.6}), (20, [7, 1, 2, 3], {"causal": False})],
    ids=str,
)
def test_the_results_are_right(kernels, heads, qo_lens, options):
    batch = LatentBatch([2100, 0, 70, 1], qo_lens, heads=heads, batch_invariant=True, padding=2, **options)
    for ctas in (0, 1, 2):
        kernels.verify(batch, ctas=ctas)


@each_kernel
def test_a_chunk_and_a_decode_alone_and_among_63_decodes(kernels, rng):
    prompt = LatentPrompt(kernels, 4096, 300, heads=1, dtype="bfloat16")
    prompt.assert_repeated([(0, 300)], others(rng, 40, 70), others(rng, 23, 70))
    prompt.assert_repeated(decodes(299))
    prompt.assert_repeated(decodes(299), others(rng, 40, 70), others(rng, 23, 70))


OPTIONS = {
    "5 heads": {"heads": 5},
    "16 heads": {"dtype": "bfloat16"},
    "65 heads": {"heads": 65, "kv_dtype": E5M2, "kv_scale": np.float32([0.7])},
    "128 heads": {"heads": 128},
}


@each_kernel
@pytest.mark.parametrize("name", OPTIONS)
def test_chunks_and_decodes_around_the_edge_of_a_segment(kernels, rng, name):
    prompt = LatentPrompt(kernels, 1028, 10, **OPTIONS[name])
    prompt.assert_repeated(list(pairwise([0, 5, 7, 10])), after=[(100, 3)])
    prompt.assert_repeated(decodes(5, 6), others(rng, 3), planning={"promises": True})
    prompt.assert_repeated(decodes(5), planning={"promises": True})


@each_kernel
def test_a_prompt_from_its_first_token(kernels):
    prompt = LatentPrompt(kernels, 130, 130, heads=3).check()
    prompt.assert_repeated(decodes(0, 1, 15, 16, 62, 63, 64, 65, 127, 128, 129))
    prompt.assert_repeated(list(pairwise(range(0, 131, 26))), planning={"promises": True})


@each_kernel
@pytest.mark.parametrize("heads", [16, 96])
def test_several_segments_on_any_number_of_ctas(kernels, heads):
    prompt = LatentPrompt(kernels, 4200, 2, heads=heads)
    prompt.assert_repeated([(0, 2)], planning={"ctas": 1})
    prompt.assert_repeated(decodes(1), [(70, 1)], planning={"ctas": 2})
    prompt.assert_repeated([(0, 1)], after=[(1100, 2)], planning={"ctas": 7})


@each_kernel
@pytest.mark.parametrize(
    "placement",
    [{"page_size": 1}, {"page_size": 24, "form": "csr", "paired": True}, {"page_size": 256, "padding": 7}],
    ids=str,
)
def test_any_form_of_cache(kernels, placement):
    LatentPrompt(kernels, 1100, 3).assert_repeated([(0, 2), (2, 3)], [(33, 2)], **placement)


@each_kernel
def test_a_neighbour_whose_scores_leap(kernels):
    """A kernel that rescales a whole tile when one row needs it would change the bits of the others."""
    prompt = LatentPrompt(kernels, 400, 8, heads=2)
    prompt.whole.q[::5, 0, 0] = 50
    prompt.whole.keys[0][[100, 250, 390], 0, 0] = [5, 12, 20]
    prompt.results = kernels.run(prompt.whole)
    prompt.check().assert_repeated(decodes(*range(8)))
    prompt.assert_repeated([(1, 5), (6, 8)])


@each_kernel
def test_queries_that_are_not_causal(kernels):
    batch = LatentBatch([300] * 3, [20, 1, 6], heads=8, causal=False, batch_invariant=True, dtype="float16")
    batch.keys = batch.keys[:1] * 3
    batch.q[20:] = batch.q[10:17]
    results = kernels.run(batch)
    assert_same_bits([each[20:] for each in results], [each[10:17] for each in results])


@each_gpu_kernel
@pytest.mark.sanitizer
def test_segments_in_a_small_batch(kernels):
    prompt = LatentPrompt(kernels, 2100, 2, heads=40).check()
    prompt.assert_repeated(decodes(0, 1), planning={"ctas": 1})
