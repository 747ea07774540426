"""The thread pool and the vectors that the CPU kernels are built from."""

import os

import native_programs


def test_thread_pool(tmp_path):
    program = native_programs.build("thread_pool", tmp_path, "kernels/common/thread_pool.cc")
    assert native_programs.run(program, KERNRT_NUM_THREADS="") == str(len(os.sched_getaffinity(0)))
    for threads in ("1", "5"):
        assert native_programs.run(program, KERNRT_NUM_THREADS=threads) == threads


def test_simd(tmp_path):
    native_programs.run(native_programs.build("simd", tmp_path))
