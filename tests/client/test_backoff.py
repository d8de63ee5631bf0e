from toolcell.backoff import backoff_seconds


def test_the_wait_doubles_up_to_the_longest():
    assert [backoff_seconds(n, 0.5, 3) for n in (0, 1, 2, 3, 10**6)] == [0.5, 1, 2, 3, 3]


def test_jitter_only_shortens_the_wait():
    waits = {backoff_seconds(9, 1, 8, jitter=0.25) for _ in range(100)}
    assert len(waits) > 1
    assert all(6 <= wait <= 8 for wait in waits)
