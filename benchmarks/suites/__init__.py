"""One table of cases in each module."""

from benchmarks.suites import (
    bits,
    decode,
    gemm,
    host,
    mixes,
    mla,
    moe,
    options,
    portable,
    prefill,
    qkv,
    quantize,
    rows,
    sampling,
    speculation,
)

SUITES = {
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "mixes": mixes.SUITE,
    "options": options.SUITE,
    "portable": portable.SUITE,
    "mla": mla.SUITE,
    "rows": rows.SUITE,
    "qkv": qkv.SUITE,
    "bits": bits.SUITE,
    "quantize": quantize.SUITE,
    "sampling": sampling.SUITE,
    "speculation": speculation.SUITE,
    "gemm": gemm.SUITE,
    "gemm_sweep": gemm.SWEEP,
    "gemm_portable": gemm.PORTABLE,
    "moe": moe.SUITE,
    "host": host.SUITE,
}
