"""The conformance kit on the template in C. Under ASan it checks the host's half of each kernel."""

from kit import check_quickly
from tests.devices import shell


def test_nothing_is_wrong(tmp_path):
    # The compiler is quicker without optimizing, and without the sanitizer that Python preloads.
    shell.output_of(
        """keyrail new-device acme . --kind generated
        sed -i 's/"cc -std=c11 -O2/"LD_PRELOAD= cc -std=c11 -Og/' acme.c
        cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" acme.c -o acme.so""",
        tmp_path,
    )
    check_quickly("acme", "--plugin", str(tmp_path / "acme.so"))
