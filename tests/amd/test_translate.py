"""A prefill's selected slots, against torch's indexing."""

import torch

from amd.toolchain import every_architecture
from sglang_hisparse_rocm.ops.translate import Translate


@every_architecture
def test_every_slot_is_looked_up_and_padding_stays(new_card, arch):
    card, random = new_card(arch), torch.Generator().manual_seed(0)
    mapping = torch.cat([torch.randint(1 << 31, (99,), generator=random), torch.tensor([-1])])
    slots = torch.randint(-1, 99, (5, 333), generator=random).int()
    assert torch.equal(Translate(mapping)(slots), mapping[slots].int())
    assert [launch.grid for launch in card.launches] == [(2, 1, 1)]
