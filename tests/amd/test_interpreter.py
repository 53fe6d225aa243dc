"""The interpreter gives known answers, and stops at what it must not let pass."""

import ctypes
import itertools
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from amd import known_answers
from amd.code_object import kernels_in
from amd.interpreter import Fault, dispatch
from amd.toolchain import compile_device_code, every_architecture

INPUTS = np.dtype([*((name, "u4") for name in ("a", "b", "c", "unused")), ("x", "u8"), ("y", "u8")])
EDGES = [0, 1, 31, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]


def run(kernel, groups, threads, *arrays, seed=0):
    extents = [(array.ctypes.data, array.nbytes) for array in arrays]
    params = struct.pack(f"{len(arrays)}Q", *(start for start, _ in extents))
    dispatch.run(kernel, (groups, 1, 1), threads, params, extents, random.Random(seed))


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """Inputs, and each expression's answers from the host's own compiler and processor."""
    inputs = np.random.default_rng(0).integers(0, 256, 64 * 32, np.uint8).view(INPUTS)
    for index, (p, q) in enumerate(itertools.product(EDGES, repeat=2)):
        inputs[["a", "b", "x", "y"]][index] = p, q, p << 32 | q, q << 32 | q
    library = tmp_path_factory.mktemp("host") / "answers.so"
    flags = ["-xc++", "-std=c++20", "-fwrapv", "-shared", "-fPIC", "-o", library]
    subprocess.run(["c++", *flags, "-"], input=known_answers.host_source(), text=True, check=True)
    answers = np.zeros((len(known_answers.EXPRESSIONS), len(inputs)), np.uint64)
    for n, row in enumerate(answers):
        params = struct.pack("2Q", inputs.ctypes.data, row.ctypes.data)
        ctypes.CDLL(library)[f"answer{n}"](params, len(inputs))
    return inputs, answers


@every_architecture
def test_arithmetic_equals_the_hosts(known, arch, tmp_path):
    inputs, answers = known
    (source := tmp_path / "answers.cu").write_text(known_answers.device_source())
    kernels, wrong = kernels_in(compile_device_code(source, arch, tmp_path / "answers.co")), []
    for n, expression in enumerate(known_answers.EXPRESSIONS):
        for unit, shape in (("vector", (1, len(inputs))), ("scalar", (len(inputs), 1))):
            found = np.zeros_like(answers[n])
            run(kernels[f"{unit}{n}"], *shape, inputs, found)
            if not np.array_equal(found, answers[n]):
                wrong.append(f"{expression} on the {unit} unit")
    assert not wrong


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Runs a kernel of small_kernels.cu on four waves, and gives its table."""
    source = Path(__file__).with_name("small_kernels.cu")
    kernels = kernels_in(
        compile_device_code(source, "gfx942", tmp_path_factory.mktemp("co") / "co")
    )

    def launch(name, groups=1, seed=0):
        rows = np.zeros((10, 256), np.uint32)
        rows[0] = np.random.default_rng(0).integers(100, 1000, 256)
        run(kernels[f"{name}_kernel"], groups, 256, rows, seed=seed)
        return rows

    return launch


def test_lanes_exchange_values_as_the_guide_says(small):
    own, *moved = small("lanes")[:, 64:128].tolist()
    rows = [own[first : first + 16] for first in range(0, 64, 16)]

    def by_row(change):
        return [value for row in rows for value in change(row)]

    assert moved == [
        by_row(lambda row: [7] * 3 + row[:-3]),
        by_row(lambda row: row[2:6] + [7] * 4 + row[10:14] + [7] * 4),
        by_row(lambda row: row[-5:] + row[:-5]),
        [7, *own[:-1]],
        [7] * 16 + [own[15]] * 16 + [7] * 16 + [own[47]] * 16,
        [7] * 32 + [own[31]] * 32,
        [own[value % 64] for value in own],
        [own[40]] * 64,
        [sum(value % 2 for value in own)] * 64,
    ]


def test_atomics_take_effect_one_after_another(small):
    amounts, before, drawn, counts, total, greatest, *_ = small("atomics")
    order = before.argsort()
    assert np.array_equal(before[order], amounts[order].cumsum() - amounts[order])
    assert set(total) == {amounts.sum()}
    assert greatest[:2].tolist() == [1 << 31] * 2
    for parity in (0, 1):
        assert sorted(drawn[amounts % 2 == parity]) == list(range(counts[parity]))


def test_the_order_of_waves_follows_the_seed(small):
    def order(seed):
        return tuple(small("order", groups=4, seed=seed)[1, :16].tolist())

    orders = set(map(order, range(8)))
    assert len(orders) == 8 and order(0) in orders
    assert all(sorted(waves) == list(range(16)) for waves in orders)


def test_a_partial_wait_lands_the_oldest_load(small):
    rows = small("enough_wait")
    assert rows[1, 0] == ~rows[0, 0]


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ("short_wait", "before the wait"),
        ("overrun", "outside the launch's tensors"),
        ("lds_overrun", "0x3fc is outside the LDS"),
        ("unknown", "lacks v_sad_u8"),
        ("unknown_modifier", "lacks mul on v_mul_f32"),
    ],
)
def test_a_fault_is_named(small, kernel, cause):
    with pytest.raises(Fault, match=cause):
        small(kernel)
