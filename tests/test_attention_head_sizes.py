"""Every head size. Those without a kernel of their own are padded inside the next larger one."""

import numpy as np
import pytest

from attention_batches import E4M3, E5M2, Batch, moved
from attention_paths import MIXED, each_gpu_kernel, each_kernel, each_path
from backends import on

SIZES = [*range(8, 257, 8), 512]
PAIRS = [(8, 256), (256, 8), (64, 128), (128, 64), (72, 80), (96, 72), (136, 128), (192, 64), (192, 136)]
PAIRS += [(256, 128), (128, 256), (512, 8), (512, 128), (512, 200), (512, 256)]


def verify_short_and_long(kernels, **options):
    kernels.verify(Batch([77, 300, 40, 600], [33, 1, 3, 9], **options))
    if not kernels.portable:
        kernels.verify(Batch([90, 300, 5], [8, 1, 5], **options), promises=True)


@each_kernel
@pytest.mark.parametrize("head_dim", SIZES)
def test_every_head_size(kernels, head_dim):
    verify_short_and_long(kernels, head_dim=head_dim, dtype="float16" if head_dim % 24 else "bfloat16")


@each_kernel
@pytest.mark.parametrize("head_dim", SIZES)
def test_every_head_size_in_fp8(kernels, head_dim):
    dtypes = [{"kv_dtype": E4M3}, {"kv_dtype": E5M2, "dtype": "float16"}, {"dtype": E4M3}]
    verify_short_and_long(kernels, head_dim=head_dim, **dtypes[head_dim // 8 % 3])


@each_kernel
@pytest.mark.parametrize(("head_dim", "head_dim_v"), PAIRS)
def test_pairs_of_head_sizes(kernels, head_dim, head_dim_v):
    verify_short_and_long(kernels, head_dim=head_dim, head_dim_v=head_dim_v)
    verify_short_and_long(kernels, head_dim=head_dim, head_dim_v=head_dim_v, kv_dtype=E4M3, layout="HND")


@each_path
@pytest.mark.parametrize("head_dim", [72, 80, 512])
def test_head_sizes_on_every_path(kernels, path, head_dim):
    path.verify(kernels, path.batch(head_dim=head_dim, heads=(4, 1), form="packed", padding=2))


@pytest.mark.parametrize("kv_dtype", ["bfloat16", E4M3])
@pytest.mark.parametrize("head_dim", [72, 80, 96, 192, 256, 512])
def test_head_sizes_of_open_models_at_both_entry_points(backend, head_dim, kv_dtype):
    Batch([77], [33], head_dim=head_dim, kv_dtype=kv_dtype).verify(backend)
    Batch([77], [33], head_dim=head_dim, kv_dtype=kv_dtype, form="packed").verify_unplanned(backend)


@on(gpu=False)
@pytest.mark.parametrize("head_dim", [8, 72, 512])
def test_head_sizes_in_float32(backend, head_dim):
    MIXED.batch(head_dim=head_dim, dtype="float32").verify(backend)


@each_kernel
@pytest.mark.parametrize("head_dim", [8, 72, 96, 136, 200])
@pytest.mark.parametrize("form", ["rows", "packed"])
def test_channels_beyond_the_head_are_neither_read_nor_written(kernels, head_dim, form):
    backend, batch = kernels.backend, MIXED.batch(head_dim=head_dim, form=form, padding=1)
    arguments = batch.inputs() | batch.outputs()
    wide = {
        name: backend.array(np.concatenate([array, np.full_like(array, np.nan)], -1))
        for name, array in arguments.items()
        if name in ("q", "k", "v", "out")
    }
    views = {name: array[..., :head_dim] for name, array in wide.items()}
    batch.check(backend, *map(backend.float64, kernels.plan(batch).run(**moved(backend, arguments) | views)))
    assert np.isnan(backend.float64(wide["out"])[..., head_dim:]).all()


@each_gpu_kernel
@pytest.mark.sanitizer
@pytest.mark.parametrize(("head_dim", "kv_dtype"), [(72, None), (72, E4M3), (200, E5M2), (512, None)])
def test_odd_head_sizes_in_a_small_batch(kernels, head_dim, kv_dtype):
    batch = Batch([700, 150, 20, 3], [9, 1, 40, 2], heads=(4, 1), head_dim=head_dim, kv_dtype=kv_dtype)
    kernels.verify(batch, ctas=4)
