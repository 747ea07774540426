"""Attention's planner, which is the same code on the CPU and the GPU."""

import os

import native_programs

SANITIZERS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def test_schedules_cover_and_balance_random_batches(tmp_path):
    batches = 200 * int(os.environ.get("KERNRT_TEST_BATCHES", "8"))
    program = native_programs.build("planner_test", tmp_path, flags=SANITIZERS)
    # The leak checker needs ptrace, which containers often forbid.
    assert (
        native_programs.run(program, batches, ASAN_OPTIONS="detect_leaks=0") == f"{batches} batches passed\n"
    )


def test_divisor(tmp_path):
    native_programs.run(native_programs.build("divisor_test", tmp_path))
