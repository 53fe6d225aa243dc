"""What the compiler makes of the kernels, through the loader that runs on ROCm."""

import re
from dataclasses import replace

import pytest
from support import ROOT, run_python

from amd.card import Card
from amd.code_object import kernels_in
from amd.counts import count
from amd.interpreter.instructions import prepare
from amd.shapes import DSA, LIMITS, V4
from amd.toolchain import ARCHITECTURES, HIPCC, ROCM, every_architecture
from sglang_hisparse_rocm.layout.rows import V4_PACKED, RowLayout
from sglang_hisparse_rocm.ops import jit, swap_in, verify


def swap_in_for(shape, paged=False):
    sizes = shape.top_k, shape.slots, shape.context
    return lambda target: swap_in.load(target, shape.layout, *sizes, paged)


def verify_for(drafts):
    return lambda target: verify.load(target, DSA.layout, DSA.top_k, drafts, drafts * DSA.top_k)


def source(name, layout=None):
    return lambda target: jit.load(name, target, **(layout.defines() if layout else {}))


BUILDS = {
    "swap-in": swap_in_for(DSA),
    "swap-in, V4": swap_in_for(V4),
    "swap-in, at the limits": swap_in_for(LIMITS),
    "swap-in, uneven": swap_in_for(replace(LIMITS, slots=7168, layout=RowLayout(576))),
    "swap-in, paged": swap_in_for(DSA, paged=True),
    "swap-in, paged V4": swap_in_for(V4, paged=True),
    "verify": verify_for(4),
    "verify, at the limits": verify_for(8),
    "bind drafts": source("bind_drafts.cu"),
    "resize": source("resize.cu", RowLayout(576)),
    "resize, V4": source("resize.cu", V4_PACKED),
    "fetch": source("fetch.cu", RowLayout(576)),
    "fetch, V4": source("fetch.cu", V4_PACKED),
    "backup": source("backup.cu", V4_PACKED),
    "transfer": source("transfer.cu", V4_PACKED),
    "translate": source("translate.cu"),
    "bind": source("bind.cu"),
}


def built(name, arch, lanes=64):
    with Card(arch, lanes=lanes).installed() as card:
        return list(kernels_in(BUILDS[name](card.target).path).values())


def listing(name, arch):
    return [instruction.text for kernel in built(name, arch) for instruction in kernel.instructions]


@every_architecture
@pytest.mark.parametrize("name", BUILDS)
def test_a_kernel_is_wave64_without_scratch_and_within_lds(arch, name):
    for kernel in built(name, arch):
        assert kernel.target.endswith(arch)
        assert kernel.facts["wavefront_size"] == 64
        assert kernel.facts["private_segment_fixed_size"] == 0
        assert kernel.facts["group_segment_fixed_size"] <= 64 << 10
        assert (kernel.facts["group_segment_fixed_size"] > 0) == (
            kernel.name in ("swap_in", "place")
        )


@every_architecture
@pytest.mark.parametrize("name", BUILDS)
def test_a_kernel_has_no_lds_permute_and_nothing_that_the_interpreter_lacks(arch, name):
    for kernel in built(name, arch):
        assert count(kernel.instructions).lds_permutes == 0
        for instruction in kernel.instructions:
            prepare(instruction)


@every_architecture
@pytest.mark.parametrize(
    ("name", "registers", "spills"),  # 80 registers let six waves share a SIMD, and 96 five
    [
        *((name, 80, 0) for name in ("swap-in", "swap-in, V4", "fetch", "fetch, V4")),
        ("swap-in, paged", 96, 0),
        ("swap-in, paged V4", 80, 0),
    ],
)
def test_a_deployed_kernel_keeps_to_its_registers_and_reads_no_hidden_argument(
    arch, name, registers, spills
):
    (kernel,) = built(name, arch)
    assert kernel.facts["vgpr_count"] <= registers
    assert kernel.facts["sgpr_spill_count"] <= spills  # into lanes of a vector register
    assert [argument[".value_kind"] for argument in kernel.facts["args"]] == ["by_value"]


def test_every_shipped_kernel_is_built_here():
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.cu"))
    shipped = set(re.findall(r"HS_KERNEL\(\w+\)\s+(\w+)_kernel", sources))
    assert {kernel.name for name in BUILDS for kernel in built(name, "gfx942")} == shipped


@pytest.mark.parametrize(("arch", "lanes"), [("gfx90a", 64), ("gfx1100", 32)])
@pytest.mark.parametrize("name", ["swap-in", "swap-in, paged"])
def test_swap_in_compiles_for_other_cards(arch, lanes, name):
    (kernel,) = built(name, arch, lanes)
    assert kernel.facts["wavefront_size"] == lanes


def test_the_libraries_load_beside_the_real_runtime():
    """In a fresh process, because this one has a stand-in for the runtime."""
    run = run_python(
        f"""
        from sglang_hisparse_rocm.ops import jit

        for arch in {ARCHITECTURES}:
            jit.load("bind.cu", target := jit.Target("hip", arch, 64, 304))
        runtime = jit.load("host_memory.cu", target)
        print(runtime.explain(runtime.symbols.device_address(None, None)))
        """,
        env={
            "ROCM_HOME": str(ROCM),
            "LD_LIBRARY_PATH": str(ROCM / "lib"),
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        },
    )
    assert re.search("device|invalid", run.stdout), run.stderr


def most_host_loads_in_flight(instructions):
    """Loads return in order, and `vmcnt(n)` waits until at most n are outstanding."""
    outstanding, most = [], 0
    for instruction in instructions:
        if instruction.startswith(("global_", "flat_", "buffer_load")):
            outstanding.append(bool(re.fullmatch(r"\w+_load_dwordx4 .* nt", instruction)))
        elif wait := re.search(r"vmcnt\((\d+)\)", instruction):
            outstanding = outstanding[max(len(outstanding) - int(wait[1]), 0) :]
        most = max(most, sum(outstanding))
    return most


@every_architecture
@pytest.mark.parametrize(
    "name", ["swap-in", "swap-in, V4", "swap-in, paged", "fetch", "fetch, V4", "resize"]
)
def test_host_loads_are_16_bytes_wide_and_several_are_in_flight(arch, name):
    assert most_host_loads_in_flight(listing(name, arch)) >= 3


@every_architecture
@pytest.mark.parametrize("name", ["swap-in", "swap-in, paged"])
def test_the_ticket_is_ordered_across_dies(arch, name):
    instructions = listing(name, arch)
    fences = ("buffer_wbl2 sc1", "global_atomic_add ", "buffer_inv sc1")
    assert [f for line in instructions for f in fences if line.startswith(f)] == list(fences)


def test_host_code_builds_where_the_cpp_compiler_is_hipcc(tmp_path):
    compiler = tmp_path / "c++"  # CI's hipcc compiles, but cannot link
    compiler.write_text(
        f'#!/bin/sh\ncase " $* " in *" -c "*) exec "{HIPCC}" "$@";; esac\nexec c++ "$@"\n'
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


@every_architecture
@pytest.mark.parametrize("name", ["verify", "verify, at the limits"])
def test_place_chooses_its_slots_without_waiting_for_the_host(arch, name):
    (place,) = (kernel for kernel in built(name, arch) if kernel.name == "place")
    texts = [instruction.text for instruction in place.instructions]
    first = next(n for n, text in enumerate(texts) if re.fullmatch(r"\w+_load_dwordx4 .* nt", text))
    last = max(n for n, text in enumerate(texts) if text == "s_barrier")
    assert first < last and not [text for text in texts[first:last] if "vmcnt" in text]
