"""The kernel source against its plain reference, on CPU waves and on a GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import DEPLOYED, FULL, LARGEST, RAGGED, SEVERAL_WAVES, check_against_reference

from sglang_hisparse_rocm.ops.jit import Target

both_widths = pytest.mark.parametrize("lanes", [64, 32])


@both_widths
@pytest.mark.parametrize("shape", [RAGGED, FULL, SEVERAL_WAVES], ids=str)
@settings(max_examples=12)
@given(seed=st.integers(0, 1 << 32))
def test_small_shapes_match_the_reference(shape, lanes, seed):
    check_against_reference(shape, seed, Target(lanes=lanes, compute_units=16), steps=12)


@both_widths
@pytest.mark.parametrize("shape", [DEPLOYED, LARGEST], ids=str)
def test_large_shapes_match_the_reference(shape, lanes):
    check_against_reference(shape, lanes, Target(lanes=lanes, compute_units=16))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [RAGGED, FULL, SEVERAL_WAVES, DEPLOYED, LARGEST], ids=str)
def test_the_gpu_build_matches_the_reference(shape):
    for seed in range(2):
        check_against_reference(shape, seed, device="cuda")
