"""One table of cases in each module."""

from benchmarks.suites import decode, host, mixes, portable, prefill, rows, sampling

SUITES = {
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "mixes": mixes.SUITE,
    "portable": portable.SUITE,
    "rows": rows.SUITE,
    "sampling": sampling.SUITE,
    "host": host.SUITE,
}
