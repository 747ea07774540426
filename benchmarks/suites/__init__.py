"""One table of cases in each module."""

from benchmarks.suites import decode, host, mixes, options, portable, prefill, quantize, rows, sampling

SUITES = {
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "mixes": mixes.SUITE,
    "options": options.SUITE,
    "portable": portable.SUITE,
    "rows": rows.SUITE,
    "quantize": quantize.SUITE,
    "sampling": sampling.SUITE,
    "host": host.SUITE,
}
