"""Real gfx942 and gfx950 builds, through the loader that runs on ROCm. Nothing is launched."""

import re

import amd
import pytest
from support import run_python

from sglang_hisparse_rocm.limits import MAX_BUFFER_SLOTS, MAX_CONTEXT, MAX_TOP_K
from sglang_hisparse_rocm.ops.rows import V4_PACKED, RowLayout

ARCHITECTURES = ("gfx942", "gfx950")
LIMITS = f"{MAX_TOP_K}, {MAX_BUFFER_SLOTS}, {MAX_CONTEXT}"
BUILDS = {
    "swap-in": f"swap_in.build(target, {RowLayout(576)}, 2048, 4096, 1 << 20)",
    "swap-in, V4": f"swap_in.build(target, {V4_PACKED}, 1024, 2048, 1 << 18)",
    "swap-in, at the limits": f"swap_in.build(target, {V4_PACKED}, {LIMITS})",
    "swap-in, uneven": f"swap_in.build(target, {RowLayout(1152)}, 2048, 7168, {MAX_CONTEXT})",
    "fetch": f"jit.load('fetch.cu', target, **{RowLayout(576)}.defines())",
    "fetch, V4": f"jit.load('fetch.cu', target, **{V4_PACKED}.defines())",
    "backup": f"jit.load('backup.cu', target, **{V4_PACKED}.defines())",
    "transfer": f"jit.load('transfer.cu', target, **{V4_PACKED}.defines())",
    "bind": "jit.load('bind.cu', target)",
}
every_architecture = pytest.mark.parametrize("arch", ARCHITECTURES)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """(architecture, build) -> code object. A fresh process, because it loads the HIP runtime."""
    amd.require_compiler()
    lines = [f"print({build}.path)" for build in BUILDS.values()]
    run = run_python(
        f"""
        import ctypes
        from sglang_hisparse_rocm.ops import jit, swap_in
        from sglang_hisparse_rocm.ops.rows import RowLayout

        for arch in {ARCHITECTURES}:
            target = jit.Target("hip", arch, 64, 304)
            {"; ".join(lines)}
        runtime = jit.load("host_memory.cu", target)
        print(runtime.explain(runtime.symbols.device_address(None, None)))
        """,
        env={
            "ROCM_HOME": str(amd.ROCM),
            "LD_LIBRARY_PATH": str(amd.ROCM / "lib"),
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        },
    )
    assert run.returncode == 0, run.stderr
    *libraries, answer = run.stdout.splitlines()
    assert re.search("device|invalid", answer), "the call should reach the HIP runtime and fail"
    keys = [(arch, name) for arch in ARCHITECTURES for name in BUILDS]
    return {
        key: amd.code_object(library, tmp_path_factory.mktemp("amd"))
        for key, library in zip(keys, libraries, strict=True)
    }


@every_architecture
@pytest.mark.parametrize("name", BUILDS)
def test_a_kernel_is_wave64_without_scratch_and_within_lds(built, arch, name):
    facts = amd.facts(built[arch, name])
    assert facts["target"].endswith(arch)
    assert facts["wavefront_size"] == "64"
    assert facts["private_segment_fixed_size"] == "0"
    assert int(facts["group_segment_fixed_size"]) <= 64 << 10
    assert (int(facts["group_segment_fixed_size"]) > 0) == name.startswith("swap-in")


def most_host_loads_in_flight(instructions):
    """Loads return in order, and `vmcnt(n)` waits until at most n are outstanding."""
    outstanding, most = [], 0
    for instruction in instructions:
        if instruction.startswith(("global_", "flat_", "buffer_load")):
            outstanding.append(bool(re.fullmatch(r"global_load_dwordx4 .* nt", instruction)))
        elif wait := re.search(r"vmcnt\((\d+)\)", instruction):
            outstanding = outstanding[max(len(outstanding) - int(wait[1]), 0) :]
        most = max(most, sum(outstanding))
    return most


@every_architecture
@pytest.mark.parametrize("name", ["swap-in", "swap-in, V4", "fetch", "fetch, V4"])
def test_host_loads_are_16_bytes_wide_and_several_are_in_flight(built, arch, name):
    assert most_host_loads_in_flight(amd.instructions(built[arch, name])) >= 3


@every_architecture
def test_the_ticket_is_ordered_across_dies(built, arch):
    instructions = amd.instructions(built[arch, "swap-in"])
    fences = ("buffer_wbl2 sc1", "global_atomic_add ", "buffer_inv sc1")
    assert [f for line in instructions for f in fences if line.startswith(f)] == list(fences)


def test_host_code_builds_where_the_cpp_compiler_is_hipcc(tmp_path):
    amd.require_compiler()
    compiler = tmp_path / "c++"  # CI's hipcc compiles, but cannot link
    compiler.write_text(
        f'#!/bin/sh\ncase " $* " in *" -c "*) exec "{amd.ROCM}/bin/hipcc" "$@";; esac\n'
        'exec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    run = run_python(
        """
        import torch
        from sglang_hisparse_rocm.ops.bookkeeping import pick_openers

        print(*pick_openers(torch.tensor([65, 66, 1]), 64)[0])
        """,
        env={"CXX": str(compiler), "TVM_FFI_CACHE_DIR": str(tmp_path)},
    )
    assert run.stdout.split() == ["0", "-1", "1"], run.stderr
