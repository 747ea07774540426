import native_programs
from test_c import build, on_each_device


@on_each_device
def test_mla_in_plain_c(tmp_path, device):
    native_programs.run(build("tests/native/c_mla.c", tmp_path, device))
