"""The drafter beside a head: how our n-gram matches improve an engine's own EAGLE or MTP drafts.

A head is good at new text, and the index is good at text that repeats, so each position of a draft
should go to whichever knows more. We join in three ways:

- **Mixing.** If the head runs a pass for each position and shows its logits, we rewrite the logits
  of our candidates before the head picks its token. The head then goes on from that token, so one
  draft can pass back and forth between the two.
- **Swapping.** Other heads hide their logits, so we see only their finished draft. Wherever our
  confidence is at least `mixer.MIN_SWAP`, our token replaces the head's, even if the two are the
  same. The first replacement that differs ends the head's part of the draft.
- **Continuing.** In both cases, the drafter goes on from the head's last token, up to k.

A step launches these, and the host waits for none of them:

    begin    enter_kernel, exchange_kernel   index the new tokens, and find the service's guess
             learn_kernel                    train the mixing weights on the last step's outcome
    mix      sum_kernel, mix_kernel          once for each position, inside the head's CUDA graphs
    finish   finish_kernel                   swap and continue, and post the final draft

Only the first tensor-parallel rank has an index and runs those kernels. It writes its decisions to
`Edits`, which the engine broadcasts and every rank applies.

Why the output stays exact
--------------------------
vLLM's rejection sampler is exact if each draft token was drawn from the distribution that the
sampler is told of, and if no position is trimmed because of its own token. So the sampler reads the
same rewritten logits that the head drew from, and a token that we put in is reported as certain.
And what we do at a position, and our confidence there, depend only on the tokens before it and on
the head's logits: never on what the head drew at that position.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from starsd_vllm.drafting import mixer
from starsd_vllm.drafting.device import TokenTable, vector_len
from starsd_vllm.drafting.kernels import MAX_MATCHES
from starsd_vllm.drafting.launcher import Launcher
from starsd_vllm.mailbox import head_kernels as kernels
from starsd_vllm.mailbox.device import Device
from starsd_vllm.mailbox.edits import Edits

# A confidence that no token reaches, since confidences are out of 255.
_NEVER_SWAP = 256


class HeadTraits(NamedTuple):
    """What the kernels must know about an engine's head."""

    num_tokens: int  # how many tokens the head drafts
    vocab_size: int  # the number of ids that both the head and the target have
    # Whether it shows each position's logits, and goes on from the token that they give.
    mixes: bool
    may_swap: bool = True  # False if it keeps a state that fits only its own tokens
    samples: bool = False  # whether it draws its drafts from its distribution, above temperature 0
    shows_seeds: bool = True  # If False, any request above temperature 0 may be a seeded one.
    watermarks: bool = False  # whether there is a watermark, which only the head's drafts carry


class BesideHead:
    """Launches the first rank's kernels beside a head.

    A step is `begin`, then a `mix` for each of the head's positions if it `mixes`, then `finish`.
    """

    def __init__(self, device: Device, head: HeadTraits, edits: Edits) -> None:
        self.device = device
        self.head = head
        self.edits = edits
        drafter = device.drafter
        num_slots, k = edits.words.shape
        num_lanes = device.num_lanes
        num_features = kernels.NUM_FEATURES.value
        self._num_parts = -(-head.vocab_size // kernels.SUM_BLOCK.value)

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=edits.words.device)

        # `head_kernels` describes these tensors.
        squares = (mixer.INITIAL_SQUARES,) * num_features
        self.weights = torch.tensor(
            [mixer.HEAD_WEIGHTS, mixer.HEAD_WEIGHTS, squares], device=edits.words.device
        )
        self._sums = zeros(num_slots, kernels.SUMS_ROWS.value, self._num_parts)
        self.mixed = zeros(num_slots, kernels.MIXED_ROWS.value, num_lanes, dtype=torch.int32) - 1
        training_rows = zeros(
            mixer.NUM_TRAINING_ROWS, kernels.TRAINING_WORDS.value, dtype=torch.int64
        )
        samples_shape = mixer.NUM_TRAINING_ROWS, num_lanes, MAX_MATCHES.value
        sample_ids = zeros(*samples_shape, dtype=torch.int32)
        sample_features = zeros(*samples_shape, num_features)
        sample_probs = zeros(*samples_shape)

        # The kernels' last arguments, which are the same in every step.
        common_arguments = (
            self.mixed,
            device.claims,
            device.notes,
            device.guesses,
            drafter.words,
            drafter.lookup,
            drafter.states,
            num_lanes,
            drafter.reads_history,
            drafter.capacity,
            head.vocab_size,
            head.shows_seeds,
            head.watermarks,
        )
        self._mix_arguments = (
            self._sums,
            self.weights,
            sample_ids,
            sample_features,
            sample_probs,
            edits.logits,
            *common_arguments,
            self._num_parts,
            vector_len(self._num_parts),
        )
        self._finish_arguments = (
            training_rows,
            edits.words,
            device.head_choices,
            *common_arguments,
            k,
            head.num_tokens,
            head.mixes,
            mixer.MIN_SWAP if head.may_swap else _NEVER_SWAP,
            head.samples,
        )
        self._learn_arguments = (
            training_rows,
            self.weights,
            sample_ids,
            sample_features,
            sample_probs,
            device.claims,
            drafter.words,
            drafter.states,
            num_lanes,
        )
        self._sum = Launcher(kernels.sum_kernel, num_warps=4)
        self._mix = Launcher(kernels.mix_kernel, num_warps=1)
        self._finish = Launcher(kernels.finish_kernel, num_warps=1)
        self._learn = Launcher(kernels.learn_kernel, num_warps=8)

    def begin(
        self, histories: TokenTable, slots: Tensor, num_sampled: Tensor, num_reqs: int, k: int
    ) -> None:
        """Begin a step, before the head runs. The arguments are those of `Device.propose`."""
        self.device.propose(histories, slots, num_sampled, num_reqs, k, beside_head=True)
        if self.head.mixes:
            self._learn(1, (), *self._learn_arguments)

    def skip(self) -> None:
        """Call this instead of `begin`, so that the head's graphs find nothing to mix."""
        self.device.notes.zero_()

    def mix(
        self,
        logits: Tensor,  # in and out: [requests, vocabulary]: the head's, for one position
        slots: Tensor,  # [requests]: -1 for a row of padding
        drafts: Tensor,  # [requests, k]: the head's tokens before that position
        temperatures: Tensor,  # [slots]
        position: Tensor,  # one element: the position in the draft
    ) -> None:
        """Rewrite the logits of our candidates, and record the changes in `edits.logits`.

        A CUDA graph may capture this call, so all that changes between steps must be on the device.
        """
        num_reqs = len(logits)
        stride = logits.stride(0)
        key = logits.dtype, stride, slots.dtype
        self._sum(
            num_reqs * self._num_parts,
            key,
            logits,
            stride,
            slots,
            self._sums,
            self.head.vocab_size,
            self._num_parts,
        )
        self._mix(
            num_reqs,
            key,
            logits,
            stride,
            slots,
            drafts,
            drafts.stride(0),
            temperatures,
            position,
            *self._mix_arguments,
        )

    def finish(self, slots: Tensor, num_reqs: int, drafts: Tensor, temperatures: Tensor) -> None:
        """Decide each position of the final drafts, in `edits.words`. `drafts` are the head's."""
        stamp, records = self.device.newest_step()
        self._finish(
            num_reqs,
            (slots.dtype,),
            slots,
            drafts,
            drafts.stride(0),
            temperatures,
            stamp,
            records,
            *self._finish_arguments,
        )
