import random

from fr_otel.model.record import Frame
from fr_otel.recorder.context import Context
from fr_otel.wire import CALL, NO_BACKWARD

S = 10**9
FORWARD, LOSS = Frame("forward", "model.py", 7), Frame("train", "train.py", 30)


def context():
    made = Context()
    made.sites += [FORWARD, LOSS]
    return made


def test_an_op_belongs_to_the_step_in_which_it_was_issued_and_to_none_before_the_first():
    noted = context()
    noted.add_step(1, 10 * S)
    noted.add_step(2, 20 * S)
    assert [noted.at(at * S)[0] for at in (5, 10, 19, 25)] == [None, 1, 1, 2]


def test_steps_from_before_the_clock_was_set_back_claim_no_later_op():
    noted = context()
    noted.add_step(1, 100 * S)
    noted.add_step(2, 50 * S)
    assert noted.at(101 * S)[0] == 2


def test_an_op_issued_between_two_calls_has_no_site():
    noted = context()
    noted.add_calls(CALL.pack(10 * S, 11 * S, 0))
    assert [noted.at(at * S)[1] for at in (9, 10, 12)] == [None, FORWARD, None]


def test_an_op_issued_during_backward_has_its_line_unless_it_has_its_own():
    noted = context()
    noted.add_backward(10 * S, 1)
    noted.add_calls(CALL.pack(12 * S, 13 * S, 0))
    assert [noted.at(at * S)[1] for at in (11, 12, 14)] == [LOSS, FORWARD, LOSS]
    noted.add_backward(15 * S, NO_BACKWARD)
    assert noted.at(16 * S)[1] is None


def test_ops_of_one_backward_pass_share_a_number():
    noted = context()
    for at, site in ((10, 1), (20, NO_BACKWARD), (30, 1)):
        noted.add_backward(at * S, site)
    before, first, same, between, second = (noted.at(at * S)[2] for at in (5, 11, 19, 25, 31))
    assert before is between is None and first == same != second


def test_an_answer_does_not_depend_on_earlier_questions_or_on_the_order_in_which_calls_came():
    draw = random.Random(0)
    calls = [CALL.pack(at, at + 4, draw.randrange(2)) for at in range(0, 1000, 10)]

    def filled(noted, calls):
        for at in range(15, 1000, 70):
            noted.at(at + 1)
            noted.add_step(at, at)
            noted.at(at + 21)
            noted.add_backward(at + 20, NO_BACKWARD if at % 3 else 1)
        noted.add_calls(b"".join(calls))
        return noted

    asked = filled(context(), draw.sample(calls, len(calls)))
    for at in (*range(1000, -5, -7), *range(2, 1000, 10), *draw.sample(range(1000), 200)):
        fresh = filled(context(), calls)
        fresh.at(-1)
        assert asked.at(at) == fresh.at(at)


def test_a_step_that_is_heard_of_later_counts_for_the_next_question():
    noted = context()
    noted.add_step(1, 10 * S)
    assert noted.at(30 * S) == (1, None, None)
    noted.add_step(2, 20 * S)
    assert noted.at(30 * S) == (2, None, None)
    noted.add_backward(25 * S, 1)
    assert noted.at(30 * S)[:2] == (2, LOSS)
