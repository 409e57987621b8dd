from titan_elastic.runtime import identity


def test_storage_is_a_copy_only_if_a_file_never_shows_and_that_is_said_once(monkeypatch):
    evidence, verdicts = identity._Evidence(), []
    looks = [
        (0, "a", False),
        (60, "a", True),
        (200, "a", False),
        (200, "b", False),
        (291, "b", False),
        (999, "b", False),
    ]
    for now, name, shows in looks:
        monkeypatch.setattr(identity.time, "monotonic", lambda now=now: now)
        verdicts.append(evidence.stays_away([name], lambda _, shows=shows: shows))
    assert verdicts == [False, False, False, False, True, False]
