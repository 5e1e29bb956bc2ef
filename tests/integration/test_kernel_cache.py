"""The on-disk cache of compiled kernels."""

import os
import subprocess
import sys


def test_a_kernel_is_recompiled_when_its_helper_changes_but_not_in_a_copied_directory(tmp_path):
    script = "from outer import entry; print(entry(), sum(entry.stats.cache_hits.values()))"
    command, outputs = [sys.executable, "-B", "-c", script], []
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": ""}
    for name, value in (("study", 1), ("copy", 1), ("copy", 2)):
        (directory := tmp_path / name).mkdir(exist_ok=True)
        (directory / "outer.py").write_text(
            "from sgdlab.kernels.jit import kernel\nfrom inner import value\n"
            "@kernel\ndef entry(): return value()\n"
        )
        (directory / "inner.py").write_text(
            f"from sgdlab.kernels.jit import helper\n@helper\ndef value(): return {value}\n"
        )
        outputs.append(subprocess.check_output(command, cwd=directory, env=environment))
    assert outputs == [b"1 0\n", b"1 1\n", b"2 0\n"]


def test_kernels_need_no_cache_and_take_their_lanes_from_the_target_processor(tmp_path):
    (tmp_path / "uncached.py").write_text(
        "import numba.core.codegen as codegen\n"
        "codegen.get_host_cpu_features = lambda: '+avx512f'\n"
        "from sgdlab.kernels.jit import kernel\n"
        "from sgdlab.kernels.vectors import LANES\n"
        "@kernel\ndef entry(): return LANES\n"
        "print(entry(), entry.stats.cache_path)\n"
    )
    (blocking_file := tmp_path / "__pycache__").touch()  # permissions would not stop root
    cache_paths = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocking_file))
    environment = os.environ | cache_paths | {"NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "uncached.py"]
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"8 None\n"


def test_an_imported_constant_invalidates_the_cache_but_a_comment_does_not(tmp_path):
    script = "from module import entry; print(entry(), sum(entry.stats.cache_hits.values()))"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    outputs = []
    for comment, value in (("", 7), ("# This moves the kernel to another line.\n", 7), ("", 8)):
        (tmp_path / "module.py").write_text(
            f"{comment}from constants import VALUE\nfrom sgdlab.kernels.jit import kernel\n"
            "@kernel\ndef entry(): return VALUE\n"
        )
        (tmp_path / "constants.py").write_text(f"VALUE = {value}\n")
        (tmp_path / "gpu_module.py").write_text(f"LENGTH = {len(comment)}\n")
        command = [sys.executable, "-B", "-c", script]
        outputs.append(subprocess.check_output(command, cwd=tmp_path, env=environment))
    assert outputs == [b"7 0\n", b"7 1\n", b"8 0\n"]
