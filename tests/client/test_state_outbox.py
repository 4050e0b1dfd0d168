"""What an engine keeps of the hidden states that it has not sent."""

import weakref

from tests.support.toy_head import Engine, World


def test_a_request_that_has_ended_is_not_kept_for_its_unsent_states():
    engine = Engine(world := World(), timeout_ms=0)
    engine.open(0, 5000)
    world.paused = True
    engine.step()
    session = weakref.ref(engine.sessions[0])
    engine.release(0)
    engine.step()
    assert session() is None
