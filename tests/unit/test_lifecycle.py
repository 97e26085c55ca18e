"""The state machines, and the page that names their states."""

import re
import threading
from pathlib import Path

import pytest

from ckpt_service.protocol.coordinator.saving import states as tier_states
from ckpt_service.protocol.lifecycle import Lifecycle
from ckpt_service.protocol.messages.restoring import Phase
from ckpt_service.rank import states as rank_states
from ckpt_service.rank.saving import states as save_states
from ckpt_service.rank.saving.states import SaveState

ARCHITECTURE = Path(__file__).parents[2] / "docs/architecture.md"


def passed(life):
    return [state for state in save_states.TRANSITIONS if life.past(state).is_set()]


def test_a_state_that_is_left_or_skipped_ends_the_waits_for_it():
    life = Lifecycle(save_states.TRANSITIONS, SaveState.JOINING, threading.Event)
    assert passed(life) == []
    life.move_to(SaveState.COPYING)
    assert passed(life) == [SaveState.JOINING]
    life.move_to(SaveState.FAILED)
    assert passed(life) == [SaveState.JOINING, SaveState.COPYING, SaveState.UPLOADING]


@pytest.mark.parametrize(
    ("state", "wanted"), [("JOINING", "COMMITTED"), ("COPYING", "JOINING"), ("FAILED", "COMMITTED")]
)
def test_a_move_that_the_table_lacks_is_refused_and_changes_nothing(state, wanted):
    life = Lifecycle(save_states.TRANSITIONS, SaveState[state], threading.Event)
    with pytest.raises(AssertionError, match=f"{wanted} cannot follow SaveState.{state}"):
        life.move_to(SaveState[wanted])
    assert (life.state, passed(life)) == (SaveState[state], [])


@pytest.mark.parametrize("transitions", [save_states.TRANSITIONS, tier_states.TRANSITIONS])
def test_a_save_only_moves_on_to_states_that_are_listed_later(transitions):
    assert all(state.value < later.value for state, following in transitions.items() for later in following)


@pytest.mark.parametrize(
    ("kind", "transitions"),
    [
        (SaveState, save_states.TRANSITIONS),
        (tier_states.TierState, tier_states.TRANSITIONS),
        (rank_states.RankState, rank_states.TRANSITIONS),
        (Phase, {Phase.PLAN: {Phase.CHECK}, Phase.CHECK: {Phase.WRITE}}),
    ],
)
def test_the_architecture_page_has_each_state_and_what_may_follow_it(kind, transitions):
    table = ARCHITECTURE.read_text().partition(f"| `{kind.__name__}` |")[2].partition("\n\n")[0]
    rows = [row.split("|") for row in table.splitlines()[2:]]
    found = {row[1].strip(" `"): set(re.findall(r"`([A-Z_]+)`", row[-2])) for row in rows}
    assert found == {state.name: {later.name for later in transitions.get(state, ())} for state in kind}
