"""The hook and the agent choose the same ops."""

from fr_otel.sampling import is_sampled, next_sampled


def test_the_first_ops_are_sampled_and_then_one_in_a_hundred_out_of_time_with_any_step():
    chosen = list(filter(is_sampled, range(1, 101_000)))
    assert chosen[:1000] == list(range(1, 1001)) and len(chosen) == 2000
    assert [next_sampled(seq) for seq in chosen[:-1]] == chosen[1:]
    assert {seq % 50 for seq in chosen[1000:]} == set(range(50))
