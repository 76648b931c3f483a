from fr_otel.model.record import Frame
from fr_otel.recorder.context import Context
from fr_otel.wire import BACKWARD, NO_BACKWARD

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
    assert [noted.step_at(at * S) for at in (5, 10, 19, 25)] == [None, 1, 1, 2]


def test_steps_from_before_the_clock_was_set_back_claim_no_later_op():
    noted = context()
    noted.add_step(1, 100 * S)
    noted.add_step(2, 50 * S)
    assert noted.step_at(101 * S) == 2


def test_an_op_issued_between_two_calls_has_no_site():
    noted = context()
    noted.add_call(10 * S, 11 * S, 0)
    assert [noted.site_at(at * S) for at in (9, 10, 12)] == [None, FORWARD, None]


def test_an_op_issued_during_backward_has_its_line_unless_it_has_its_own():
    noted = context()
    noted.add_call(10 * S, BACKWARD, 1)
    noted.add_call(12 * S, 13 * S, 0)
    assert [noted.site_at(at * S) for at in (11, 12, 14)] == [LOSS, FORWARD, LOSS]
    noted.add_call(15 * S, BACKWARD, NO_BACKWARD)
    assert noted.site_at(16 * S) is None


def test_ops_of_one_backward_pass_share_a_number():
    noted = context()
    for at, site in ((10, 1), (20, NO_BACKWARD), (30, 1)):
        noted.add_call(at * S, BACKWARD, site)
    before, first, same, between, second = (noted.backward_at(at * S) for at in (5, 11, 19, 25, 31))
    assert before is between is None and first == same != second
