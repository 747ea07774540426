"""The benchmarks' shapes, floors, inputs and checks. Nothing here depends on a time."""

import dataclasses
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from backends import on

torch = pytest.importorskip("torch")

from benchmarks import attention, attention_peers, report, timing  # noqa: E402
from benchmarks.attention_reference import checker, reference  # noqa: E402
from benchmarks.harness import KERNRT, TOLERANCE, RandomTensors, Result, check_and_time, relative_error  # noqa: E402
from benchmarks.suites import SUITES, rows, sampling  # noqa: E402

ROOT = Path(__file__).parents[1]
CASES = {case.name: case for suite in SUITES.values() for case in suite.cases}

# Worked out apart from the harness, to three figures.
FLOORS = {
    "decode b1 kv1024": 1.35,
    "decode b1 kv32768": 43.1,
    "decode b8 kv4096": 43.2,
    "decode b64 kv1024": 86.6,
    "decode b64 kv4096": 345,
    "decode b256 kv512": 174,
    "decode skewed b64": 301,
    "decode b64 kv4096 page1": 345,
    "decode b64 kv4096 h8/1": 43.2,
    "decode b32 kv4096 h28/4": 86.4,
    "verify b32 q4 kv4096": 173,
    "decode b64 kv4096 fp8kv": 173,
    "decode b64 kv32768 window1024": 86.6,
    "decode b64 kv16384+128 prefix": 32.7,
    "prefill full b2 s8192 fp8": 1374,
    "prefill full b2 s8192 sparse25": 687,
    "chunk q1024 kv32768 window1024": 21.5,
    "prefill causal b1 s512": 3.37,
    "prefill causal b16 s1024": 172,
    "prefill causal b4 s4096": 687,
    "prefill causal b1 s16384": 2748,
    "prefill full b2 s8192": 2751,
    "prefill ragged b32": 387,
    "chunk q512 kv16384": 169,
    "prefill causal b4 s4096 d64": 687,
    "prefill causal b4 s4096 d256": 687,
    "mixed 1x2048 + 128 decodes": 362,
    "rmsnorm 1x4096": 1.1,
    "rmsnorm 64x4096": 1.1,
    "rmsnorm 16384x4096": 86.2,
    "rmsnorm 8192x8192": 86.2,
    "rmsnorm 262144x128": 43.1,
    "add_rmsnorm 64x4096": 1.1,
    "add_rmsnorm 16384x4096": 172,
    "silu_and_mul 64x14336": 1.77,
    "silu_and_mul 8192x14336": 226,
    "rope 64x(32+8)x128": 1.1,
    "rope 8192x(32+8)x128": 53.9,
    "sample plain logits b1": 1.1,
    "sample plain logits b64": 10.5,
    "sample plain logits b256": 42.2,
    "sample k50 p.9 logits b64": 10.5,
    "sample p.9 logits b256": 42.2,
    "top_p_renorm b64": 21.1,
}

SMALL = {"num_qo_heads": 6, "num_kv_heads": 2, "head_dim": 64}
SMALL_SHAPES = {
    "decode": attention.uniform(3, 1, 40, **SMALL),
    "page1": attention.uniform(2, 1, 9, page_size=1, **SMALL),
    "prefill": attention.uniform(2, 70, 70, **SMALL),
    "full": attention.uniform(2, 5, 33, causal=False, **SMALL),
    "mixed": attention.Shape((90, 1, 4), (130, 17, 16), **SMALL),
}
SMALL_OPTIONS = {
    "e4m3 cache": {"kv_dtype": attention.E4M3},
    "e5m2 cache": {"kv_dtype": attention.E5M2},
    "all FP8": {"dtype": attention.E4M3},
    "window": {"window_left": 20},
    "soft cap": {"soft_cap": 2.0},
    "alibi": {"alibi": True},
    "rope": {"rope_theta": 1e4},
    "sinks": {"sinks": True},
    "tree": {"tree_mask": True},
    "blocks": {"block": (2, 8), "block_density": 0.25, "causal": False},
    "prefix": {"shared_keys": 32, "prefix_hint": True},
    "invariant": {"batch_invariant": True},
}


def run_benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_floors():
    assert {name: CASES[name].floor_us for name in FLOORS} == pytest.approx(FLOORS, rel=5e-3)


def test_input_sets_exceed_the_cache_unless_they_are_tiny():
    counts = [timing.input_set_count(size) for size in (8192, 4_200_000, 134_000_000, 10**9)]
    assert counts == [40, 36, 2, 1]


def test_pages_are_shuffled_and_each_is_used_once():
    inputs = attention.make_inputs(SMALL_SHAPES["mixed"], "cpu")
    pages = inputs.page_ids.tolist()
    assert pages != sorted(pages) == list(range(9 + 2 + 1))
    assert inputs.page_indptr.tolist() == [0, 9, 11, 12]
    assert inputs.page_table[1, :2].tolist() == pages[9:11]


@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_kernrt_passes_the_attention_check(name):
    inputs = attention.make_inputs(SMALL_SHAPES[name], "cpu")
    calls = attention.kernrt_calls(attention.make_attention(inputs.shape), inputs)
    error_of = checker(inputs)
    assert error_of(calls[0]()) < TOLERANCE < error_of(calls[1]())


@pytest.mark.parametrize("name", SMALL_OPTIONS)
def test_kernrt_passes_the_attention_check_with_each_option(name):
    inputs = attention.make_inputs(attention.uniform(3, 5, 64, **SMALL, **SMALL_OPTIONS[name]), "cpu")
    calls, error_of = attention.kernrt_calls(attention.make_attention(inputs.shape), inputs), checker(inputs)
    assert error_of(calls[0]()) < TOLERANCE <= inputs.shape.tolerance < error_of(calls[1]())


@pytest.mark.parametrize("name", [name for name in SMALL_OPTIONS if name not in ("prefix", "invariant")])
def test_a_dropped_option_fails_the_attention_check(name):
    inputs = attention.make_inputs(attention.uniform(3, 5, 64, **SMALL, **SMALL_OPTIONS[name]), "cpu")
    kept = {key: getattr(inputs.shape, key) for key in ("dtype", "kv_dtype", "causal")}
    plain = dataclasses.replace(inputs, shape=attention.uniform(3, 5, 64, **SMALL, **kept), run_options={})
    out = attention.kernrt_calls(attention.make_attention(plain.shape), plain)[0]()
    assert checker(inputs)(out) > inputs.shape.tolerance


def test_shared_pages_tree_and_blocks_are_as_named():
    options = SMALL_OPTIONS["prefix"] | SMALL_OPTIONS["tree"] | SMALL_OPTIONS["blocks"]
    inputs = attention.make_inputs(attention.uniform(3, 4, 64, **SMALL, **options), "cpu")
    assert [len(column.unique()) for column in inputs.page_table.T] == [1, 1, 3, 3]
    assert inputs.run_options["mask"].tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]] * 3
    assert [blocks.sum(1).tolist() for blocks in inputs.blocks] == [[2, 2]] * 3


def test_a_name_means_one_shape_in_every_suite():
    for suite in SUITES.values():
        assert [case for case in suite.cases if case != CASES[case.name]] == []


@pytest.mark.parametrize("name", ["decode", "page1", "prefill", "full"])
def test_pytorch_on_contiguous_copies_passes_the_attention_check(name):
    inputs = attention.make_inputs(SMALL_SHAPES[name], "cpu")
    assert attention_peers.PEERS["cuDNN, contiguous"].has_shape(inputs.shape)
    assert checker(inputs)(attention_peers.pytorch_contiguous("MATH", inputs)[0]()) < TOLERANCE


def test_a_prompt_and_decodes_in_turn_pass_the_attention_check():
    inputs = attention.make_inputs(attention.Shape((40, 1, 1), (50, 17, 16), **SMALL), "cpu")
    peer = attention_peers.PEERS["kernrt, in turn"]
    assert peer.has_shape(inputs.shape)
    assert checker(inputs)(peer.make_calls(inputs)[0]()) < TOLERANCE


def test_an_unwritten_row_fails_the_attention_check_though_it_is_not_compared():
    inputs = attention.make_inputs(SMALL_SHAPES["mixed"], "cpu")
    compared, expected = reference(inputs)
    out = inputs.new_out()
    out[compared] = expected.to(out.dtype)
    assert checker(inputs)(out) == math.inf


@pytest.mark.parametrize(
    "case",
    [rows.rmsnorm(3, 256), rows.add_rmsnorm(3, 256), rows.silu_and_mul(3, 256), rows.rope(5)],
    ids=lambda case: case.name,
)
def test_kernrt_passes_the_row_check(case):
    calls, error_of = case.make_calls(KERNRT, "cpu"), case.checker("cpu")
    assert error_of(calls[0]()) < TOLERANCE < error_of(calls[1]())


def test_the_sampling_check_tells_a_sampler_from_a_constant():
    case = sampling.SamplingCase(4)
    assert case.error_of(sampling.SAMPLERS[KERNRT], "cpu") == 0
    assert case.error_of(lambda logits: torch.zeros(len(logits)), "cpu") == 1


@pytest.mark.parametrize("name", sampling.ROW_OPS)
@pytest.mark.parametrize("kind", sampling.SPREADS)
def test_kernrt_passes_the_filter_check(name, kind):
    op, rows = sampling.ROW_OPS[name], sampling.make_logits(RandomTensors("cpu"), 2, kind)
    rows = rows.softmax(-1) if op.takes_probs else rows
    assert relative_error(op.contenders[KERNRT](rows), op.expected(rows)) < TOLERANCE


def test_a_peer_that_is_missing_raises_or_is_wrong_is_reported_and_never_the_best():
    def raises():
        raise RuntimeError("no kernel |\nfor this")

    results = {
        KERNRT: Result(5.0, 0.0),
        "right": Result(10.0, 1e-3),
        "wrong": Result(1.0, 0.5),
        "raises": check_and_time(raises, float),
        "missing": check_and_time(lambda: __import__("absent_peer"), float),
    }
    line = report.table_row(
        CASES["decode b1 kv1024"], results, ["right", "wrong", "raises", "missing", "other"]
    )
    assert [cell.strip() for cell in line.strip("|").split("|")] == [
        "`decode b1 kv1024`",
        "1.35",
        "5.00",
        "10.0",
        "1.00 (wrong by 0.5)",
        "RuntimeError: no kernel for this",
        "absent_peer is not installed",
        "-",
        "0.50",
    ]


def test_a_filter_that_matches_nothing_is_refused():
    process = run_benchmarks("decode", "--filter", "rmsnorm")
    assert process.returncode == 2
    assert "no case matches 'rmsnorm'" in process.stderr


@on(framework="torch", gpu=True)
def test_the_command_prints_a_table_and_writes_json(backend, tmp_path):
    names = ["decode b1 kv1024", "rmsnorm 1x4096", "sample plain logits b1", "plan b256"]
    suites = ["decode", "rows", "sampling", "host"]
    process = run_benchmarks(
        *suites, "--filter", f"^({'|'.join(names)})$", "--no-peers", "--json", tmp_path / "out.json"
    )
    assert process.returncode == 0, process.stderr
    written = json.loads((tmp_path / "out.json").read_text())
    assert written["machine"]["gpu"] == torch.cuda.get_device_name()
    assert [row["case"] for row in written["rows"]] == names
    assert all(f"| `{name}` |" in process.stdout for name in names)
