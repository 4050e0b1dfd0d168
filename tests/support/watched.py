"""Checks a paged source from the outside: what each pass reads and writes, and its accounts."""

from collections import Counter

import numpy as np

from starsd_vllm.models.batch import PAGE_SIZE, REACH, pages_for
from starsd_vllm.sources.model import ModelSource
from starsd_vllm.sources.paged.state import NO_CARRY, NONE


class Watched:
    """A simulated world sets `world`, and its clock says when a pass is done."""

    def _run(self, batch, slots, tails):
        state, world = self.state, self.world
        written = state.pages[batch.slots // PAGE_SIZE]
        if state.common["num_carries"]:
            carries = batch.recent_slots()[0] // PAGE_SIZE
            assert carries.min() >= 0, "a token has no carry"
            written = np.append(written, state.pages[state.common["num_pages"] + carries])
        result = super()._run(batch, slots, tails)
        contexts = batch.indices[batch.span_starts[1:] - 1] + 1
        world.note_pass(slots.tolist(), np.diff(batch.span_starts), contexts)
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
            if state.common["num_carries"]:
                self._check_carries(batch, span, ids, positions)
        return result

    def _check_carries(self, batch, span, ids, positions):
        first = max(0, batch.indices[batch.span_starts[span]] - REACH) // PAGE_SIZE
        carries, start = batch.carry_table[span, first : pages_for(len(ids))], first * PAGE_SIZE
        assert carries.min() >= 0, "a carry was given up too soon"
        logged = self.world.model.carries[carries].reshape(-1, 3)[: len(ids) - start].T
        assert (logged[:2] == [ids[start:], positions[start:]]).all(), "a carry holds other text"
        if positions[0] == 0:  # else the sum has tokens that the window has left
            assert logged[2, -1] == ids.sum(), "the state is that of other text"

    def is_done(self):
        return self.world.now >= self.world.pass_ends_at

    def check_accounts(self, slots):
        state, held = self.state, Counter()
        assert set(np.flatnonzero(state.sessions["is_open"][: max(slots, default=0) + 64])) == slots
        for slot in slots:
            session = state.sessions[slot]
            places = state.places[slot, : session["num_pages"]]
            carries = places["carry"].tolist()
            held.update(places["page"].tolist())
            for guess in state.guesses[session["branches"][: session["num_branches"]]]:
                held.update(guess["pages"][: guess["num_pages"]].tolist())
                carries += guess["carries"][: guess["num_pages"]].tolist()
            held.update(carry for carry in carries if carry != NO_CARRY)
        refs, unheld = state.pages["refs"].tolist(), []
        assert held == {page: count for page, count in enumerate(refs) if count}
        for anchor, (page, num_available) in enumerate(state.pools.tolist(), len(refs)):
            before = len(unheld)
            while page != NONE:
                unheld.append(page)
                page = state.pages["next"][page]
            page = anchor
            while (page := page + state.idle_links[page, 0]) != anchor:
                unheld.append(page)
            assert num_available == len(unheld) - before
        assert sorted([*held, *unheld]) == list(range(len(refs)))


class WatchedModelSource(Watched, ModelSource):
    pass
