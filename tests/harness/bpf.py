"""Small eBPF programs that stand for those of a CNI."""

import platform

from harness.lab.network import sh

HEADERS = """
#include <linux/bpf.h>
#include <linux/pkt_cls.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
"""


def compile_program(source, output, **constants):
    flags = [f"-D{name}={value}u" for name, value in constants.items()]
    flags += ["-idirafter", f"/usr/include/{platform.machine()}-linux-gnu", "-o", str(output)]
    sh("clang", "-target", "bpf", "-O2", *flags, "-c", "-x", "c", "-", stdin=HEADERS + source)
    return str(output)
