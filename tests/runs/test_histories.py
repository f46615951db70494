"""Random histories against the rules of a run. `make soak` plays 10,000."""

from histories import play_histories


def test_no_history_breaks_a_rule(quick_folder):
    events = play_histories(range(60), quick_folder())
    assert events["histories"] == 60
    assert all(events[kind] for kind in ("removals", "roll back", "holds", "fallbacks", "refusals"))
