"""Checks a source from the outside: what each pass reads and writes, and its accounts."""

import numpy as np

from starsd_vllm.models.batch import slot_len
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.trees.state import GUESSES_PER_SLOT, NONE
from tests.support.toy import cells_of


class Watched:
    """A simulated world sets `world`, and its clock says when a pass is done."""

    def _run(self, batch, tails):
        result = super()._run(batch, tails)
        own_cells = batch.cells_before(1)[0]
        firsts = batch.session_starts[:-1]
        slots = batch.slots[batch.spans[firsts]].tolist()
        contexts = np.maximum.reduceat(batch.indices + 1, firsts)
        self.world.note_pass(slots, np.diff(batch.session_starts), contexts)

        cells = batch.first_cells[batch.spans] + own_cells
        assert len(set(slots)) == len(slots), "a session's spans are not adjacent"
        assert len(set(cells.tolist())) == len(cells), "two tokens are written to one cell"
        assert own_cells.max() < slot_len(self.max_len), "a token lies in the next slot"
        assert batch.indices.max() < self.max_len
        for span in range(len(batch.slots)) if self.world.checks_cells else ():
            self._check_text(batch, span, tails)
        return result

    def _check_text(self, batch, span, tails):
        state = self.state
        slot = batch.slots[span]
        last = batch.span_starts[span + 1] - 1
        end = batch.indices[last] + 1
        cells = batch.first_cells[span] + cells_of(batch, span, np.arange(end))
        ids, positions = self.world.model.kv[cells].T
        length = min(end, state.windows[slot]["length"])
        assert (ids[:length] == state.tokens[slot, :length]).all(), "the cells hold other text"
        assert (positions == batch.positions[last] + np.arange(1 - end, 1)).all()
        for column in np.flatnonzero(batch.logit_spans == span):
            count = min(end, len(tails))
            assert (ids[-count:] == tails[-count:, column]).all(), "it sees another guess's cells"

    def is_done(self):
        return self.world.now >= self.world.pass_ends_at

    def check_accounts(self, slots):
        state = self.state
        assert set(np.flatnonzero(state.sessions["is_open"])) == slots
        assert state.common["num_open"] == len(slots)
        for slot in slots:
            session = state.sessions[slot]
            first = slot * GUESSES_PER_SLOT
            own = sorted([session["trunk"], *session["branches"]])
            assert own == list(range(first, first + GUESSES_PER_SLOT))
            assert session["level"] != NONE or not state.links[slot].any()


class WatchedModelSource(Watched, ModelSource):
    pass
