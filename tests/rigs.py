"""Fixtures that build rigs, and close them in the right order."""

import contextlib

import pytest
import torch

KINDS = {"dsa-1": {"page_size": 1}, "dsa-64": {"page_size": 64}, "v4": {"kind": "v4"}}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def new_rig(device, sglang_loaded, cleanup):
    from sglang_hisparse_rocm.replay.rig import Rig

    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(1)  # as in the scheduler; on tensors this small, more only wait
    return lambda **options: cleanup.enter_context(Rig(device, **options))


def leave_free(pool, slots):
    """Take all but `slots` of a pool, as other requests would."""
    return pool.alloc(pool.available_size() - slots)


def decode_and_check(rig, batch, steps):
    """The number of wrong rows in `steps` steps, all of which must pass the gate."""
    wrong = 0
    for _ in range(steps):
        assert rig.decode(batch)
        wrong += rig.check()
    return wrong
