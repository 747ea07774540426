"""The CPU's matrix products in every instruction set that it has, and their benchmark."""

from importlib.util import find_spec

import pytest

import fresh_process
import native_programs

KERNELS = [f"kernels/gemm/{name}.cc" for name in ("cpu", "cpu_baseline", "cpu_avx2", "cpu_avx512")]


def test_every_instruction_set_is_right_and_the_same_on_any_number_of_threads(tmp_path):
    program = native_programs.build("gemm_cpu", tmp_path, *KERNELS, "kernels/common/thread_pool.cc")
    one, three = (native_programs.run(program, KERNRT_NUM_THREADS=threads) for threads in ("1", "3"))
    assert one == three != ""


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_the_benchmark_prints_its_table():
    options = ["--models", "smollm2-135m", "--tokens", "1", "20", "--threads", "1", "--seconds", "0.001"]
    printed = fresh_process.python(str(native_programs.ROOT / "benchmarks" / "cpu_linear.py"), *options)
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if " x 576 " in line]
    assert {row[0] for row in rows} == {"bfloat16", "float16", "float32"}
    for own, peer, ratio in (map(float, row[-3:]) for row in rows):
        assert own > 0 and peer > 0
        # Times are printed to 0.001, and their ratio to 0.01.
        assert (own - 5e-4) / (peer + 5e-4) - 5e-3 <= ratio <= (own + 5e-4) / (peer - 5e-4) + 5e-3
