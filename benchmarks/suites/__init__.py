"""One table of cases in each module."""

from benchmarks.suites import decode, host, mixes, prefill, rows, sampling

SUITES = {
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "mixes": mixes.SUITE,
    "rows": rows.SUITE,
    "sampling": sampling.SUITE,
    "host": host.SUITE,
}
