"""Checks a paged source from the outside: what each pass reads and writes, and its accounts."""

from collections import Counter

import numpy as np

from starsd_vllm.models.batch import PAGE_SIZE
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.paged.state import NONE


class Watched:
    """A simulated world sets `world`, and its clock says when a pass is done."""

    def _run(self, batch, slots, tails):
        state, world = self.state, self.world
        written = state.pages[batch.slots // PAGE_SIZE]
        result = super()._run(batch, slots, tails)
        world.note_pass(slots.tolist(), len(batch.token_ids))
        assert (written["refs"] == 1).all(), "a shared page is being written"
        assert not written["is_published"].any(), "a published page is being written"
        assert len(set(batch.slots.tolist())) == len(batch.slots), "two rows write to one place"
        assert batch.indices.max() < self.max_len
        for span, slot in enumerate(slots if world.checks_pages else ()):
            last = batch.span_starts[span + 1] - 1
            end = batch.indices[last] + 1
            ids, positions = world.model.kv[batch.page_table[span]].reshape(-1, 2)[:end].T
            length = min(end, state.windows[slot]["length"])
            assert (ids[:length] == state.tokens[slot, :length]).all(), "the pages hold other text"
            assert (positions == batch.positions[last] + np.arange(1 - end, 1)).all()
        return result

    def is_done(self):
        return self.world.now >= self.world.pass_ends_at

    def check_accounts(self, slots):
        state, held = self.state, Counter()
        assert set(np.flatnonzero(state.sessions["is_open"][: max(slots, default=0) + 64])) == slots
        for slot in slots:
            session = state.sessions[slot]
            held.update(state.places[slot, : session["num_pages"]]["page"].tolist())
            for guess in state.guesses[session["branches"][: session["num_branches"]]]:
                held.update(guess["pages"][: guess["num_pages"]].tolist())
        refs = state.pages["refs"].tolist()
        assert held == {page: count for page, count in enumerate(refs) if count}
        unheld, page = [], state.common["free_page"]
        while page != NONE:
            unheld.append(page)
            page = state.pages["next"][page]
        page = len(refs)
        while (page := page + state.idle_links[page, 0]) != len(refs):
            unheld.append(page)
        assert sorted([*held, *unheld]) == list(range(len(refs)))
        assert state.common["num_available"] == len(unheld)


class WatchedModelSource(Watched, ModelSource):
    pass
