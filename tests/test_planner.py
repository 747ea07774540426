"""Attention's planner and index arithmetic, which are the same code on the CPU and the GPU."""

import os

import native_programs

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The leak checker needs ptrace, which containers often forbid. Recording stacks slows every allocation.
ASAN_OPTIONS = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"


def check_seeds(name, folder, seeds, optimisation="-Og"):
    """-Og suits the programs that take longer to compile than to run."""
    seeds *= int(os.environ.get("KERNRT_TEST_BATCHES", "8"))
    program = native_programs.build(name, folder, flags=[optimisation, *SANITIZERS])
    assert native_programs.run(program, seeds, ASAN_OPTIONS=ASAN_OPTIONS) == f"{seeds} passed\n"


def test_schedules_cover_and_balance_random_batches(tmp_path):
    check_seeds("planner_test", tmp_path, 200, "-O1")


def test_derived_plans_cover_sound_input_and_stay_in_bounds_on_any(tmp_path):
    check_seeds("derived_test", tmp_path, 100)


def test_workspace_and_scratch_suffice_on_every_gpu(tmp_path):
    check_seeds("layout_test", tmp_path, 2000)


def test_divisor(tmp_path):
    native_programs.run(native_programs.build("divisor_test", tmp_path))


def test_masks_are_read_within_their_rows(tmp_path):
    program = native_programs.build("mask_test", tmp_path, flags=SANITIZERS)
    native_programs.run(program, ASAN_OPTIONS=ASAN_OPTIONS)
