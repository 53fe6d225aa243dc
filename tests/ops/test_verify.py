"""The kernels that verify draft tokens against their plain reference, on CPU waves and a GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import Shape, planted
from paged_cases import PagedCase
from verify_cases import check_verify

from sglang_hisparse_rocm.layout.rows import RowLayout
from sglang_hisparse_rocm.ops.jit import Target

TIGHT = Shape(37, 111, 1100, RowLayout(656))  # three drafts may need every slot
ROOMY = Shape(300, 700, 40_000, RowLayout(656))  # the window is more than two drafts need


@pytest.mark.parametrize("lanes", [64, 32])
@settings(max_examples=3)
@given(seed=st.integers(0, 1 << 32))
def test_random_lives_match_the_reference(lanes, seed):
    check_verify(TIGHT, 3, seed, Target(lanes=lanes, compute_units=16), steps=12)


def test_several_waves_match_the_reference():
    seen = check_verify(ROOMY, 2, 0, Target(lanes=32, compute_units=16), steps=6, floors=2)
    assert seen.keys() == {"whole", "window", "larger"}


def test_a_row_that_is_not_pinned_is_caught(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_FFI_CACHE_DIR", str(tmp_path))
    target = Target(kernels=planted(tmp_path, "look_up.h", "[place] = kKept", "[place] = 0"))
    monkeypatch.setattr(PagedCase, "WILD_SHARE", 0)
    with pytest.raises(AssertionError, match="differ in step"):
        check_verify(TIGHT, 3, 0, target, steps=12)


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [2, 4, 8])
def test_deployed_shapes_match_the_reference_on_a_gpu(drafts):
    shape = Shape(2048, drafts * 2048, 1 << 17, RowLayout(576))
    check_verify(shape, drafts, 0, device="cuda", steps=4, floors=1.5)
