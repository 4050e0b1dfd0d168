"""The blocking step's copy of the target's hidden states from the device to the host."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from starsd_vllm.engine.blocking_step import HostStates


class NewTensors(TorchDispatchMode):
    """Records the bytes of each tensor that torch allocates, by the operator's name."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not (operator.is_view or operator._schema.is_mutable):
            self.sizes.setdefault(operator.overloadpacket.__name__, []).append(result.nbytes)
        return result


@pytest.mark.parametrize("staging_bytes", [200, 1000, 1 << 16])
def test_states_arrive_whole_through_a_buffer_of_any_size_and_nothing_else_is_large(staging_bytes):
    hidden = list(torch.randn(3, 110, 8).bfloat16())  # The last ten tokens are padding.
    starts = torch.tensor([0, 97, 100])
    seq_lens = torch.tensor([97, 50])
    batch = SimpleNamespace(num_tokens=100, query_start_loc=starts, seq_lens=seq_lens)
    outcomes = torch.tensor([[1, 2], [3, 4]], dtype=torch.int32)
    staging = torch.empty(staging_bytes, dtype=torch.uint8)
    with NewTensors() as new:
        states = HostStates(outcomes, batch, hidden, staging)
    expected = torch.cat(hidden, 1).view(torch.uint8).numpy()
    assert states.outcomes == outcomes.tolist()
    assert states.before(0, 97) == (0, expected[:97].tobytes())
    assert states.before(1, 49) == (47, expected[97:99].tobytes())
    assert len(new.sizes.pop("empty")) == 1  # This is the buffer on the host.
    assert max(map(max, new.sizes.values())) < 100
