"""One table of cases in each module."""

from benchmarks.suites import decode, host, mixes, options, portable, prefill, rows, sampling, speculation

SUITES = {
    "decode": decode.SUITE,
    "prefill": prefill.SUITE,
    "mixes": mixes.SUITE,
    "options": options.SUITE,
    "portable": portable.SUITE,
    "rows": rows.SUITE,
    "sampling": sampling.SUITE,
    "speculation": speculation.SUITE,
    "host": host.SUITE,
}
