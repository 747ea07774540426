"""The choice of the Hopper kernel's configuration, which needs no GPU."""

import native_programs


def test_every_configuration_fits_and_covers_the_result(tmp_path):
    native_programs.run(native_programs.build("gemm_choices", tmp_path))
