"""The right answer for each job of tests/jobs/mistakes.py and frameworks.py. They are model-labelled."""

import contextlib
import re
from typing import NamedTuple

from tests.harness.jobs import PATIENCE_S, STALL_SECONDS
from tests.harness.matrix import HEADLINE, read_verdicts


class Mistake(NamedTuple):
    job: str
    ranks: int
    # None for a job that gets no alarm, since what it waits for moves.
    cause: str | None
    culprits: tuple[int, ...] = ()
    says: str = ""
    script: str = "mistakes.py"
    # Whether a job without an alarm ends when it is released.
    ends: bool = True
    # The releases of torch on which it is not tried.
    not_on: str = ""

    def __str__(self):
        return f"{self.job}-{self.ranks}"


MOVING = "moving; the timeout"
# There is no probe to see a monitored_barrier's op or an all_to_all's splits.
NO_PROBE = ">=2.16"
# torch's own pipeline aborts on gloo, since it sends a Long to a recv of a Float.
NO_PIPELINE = "==2.9.*"
MISTAKES = [
    Mistake("gather_on_rank_0", 4, None, says="rank 0 went in, and came to all_gather", ends=False),
    Mistake("gather_while_the_rest_sleep", 2, "lone_call", (0,), "at `if RANK == 0:` (mistakes.py"),
    Mistake("reduce_while_the_rest_end", 3, "lone_call", (0,)),
    Mistake("group_on_rank_0", 3, "lone_call", (0,), "alone called new_group"),
    Mistake("evaluate_on_rank_0", 2, "lone_call", (0,), "call model.module"),
    Mistake("log_with_a_flag", 2, "lone_call", (1,)),
    Mistake("groups_of_their_own", 4, "group_mismatch", (), "of [0, 1]; ranks 2,3 made it of [0, 1, 2, 3]"),
    Mistake("two_threads", 2, "op_mismatch", (), "two threads of rank"),
    Mistake("one_batch_short", 3, "skipped_step", (2,), "with 6 passes against 5"),
    Mistake("one_batch_short", 2, "skipped_step", (1,), "drop_last"),
    Mistake("one_batch_more", 3, "skipped_step", (2,), "rank 2 went round again"),
    Mistake("last_stage_stops_early", 4, "skipped_step", (3,), "left the loop", not_on=NO_PIPELINE),
    Mistake("middle_stage_stops_early", 4, "skipped_step", (1,), "left the loop", not_on=NO_PIPELINE),
    Mistake("unused_parameters", 2, "skipped_step", (1,), "find_unused_parameters"),
    Mistake("cleanup_after_an_exception", 2, "exception", (1,), "KeyError: label, at cleanup_after"),
    Mistake("worker_hangs", 2, "data_loading", (1,), "which is in hang (mistakes.py"),
    Mistake("loader_hangs_in_an_expected_function", 2, "data_loading", (1,), "[evaluation]"),
    Mistake("storage_hangs", 2, "storage", (1,), "/shard"),
    Mistake("lock_taken_twice", 2, "lock", (1,)),
    Mistake("log_handler_held_by_a_thread", 2, "lock", (1,), "log handler"),
    Mistake("lock_held_in_a_barrier", 2, "lock", (0,), "which rank 1 needs"),
    Mistake("late_for_a_monitored_barrier", 2, "unknown", (1,), "monitored_barrier"),
    Mistake("empty_loop", 2, None, says="it computes", ends=False),
    Mistake("hang_beside_a_busy_child", 2, "unknown", (1,)),
    Mistake("save_on_rank_0", 2, "lone_call", (0,)),
    Mistake("rank_0_works_in_a_thread", 2, None, says=MOVING),
    Mistake("rank_0_writes_slowly_in_a_thread", 2, None, says=MOVING),
    Mistake("rank_0_downloads_into_memory", 2, None, says=MOVING),
    Mistake("download_hangs", 2, "storage", (0,), "it waits for a server"),
    Mistake("ranks_queue_for_a_cache", 3, None, says=MOVING),
    Mistake("evaluator_waits_in_a_recv", 3, None, says=MOVING),
    Mistake("all_train_on_while_rank_0_uploads", 2, None, says=MOVING),
    Mistake("batch_skipped_on_a_mesh", 4, "skipped_step", (2,), "== (2, 6): continue`"),
    Mistake("rank_0_runs_a_shell_command", 2, None, says=MOVING, not_on=NO_PROBE),
    Mistake("evaluator_waits_for_weights", 3, None, says=MOVING),
    Mistake("learner_waits_for_any_actor", 3, None, says=MOVING),
    Mistake("expert_without_tokens", 4, "skipped_step", (3,), "it left out all_to_all #7"),
    Mistake("most_ranks_return_early", 4, "skipped_step", (1, 2, 3), "at `if not requests: return`"),
    Mistake("one_more_micro_batch", 3, "skipped_step", (1,), "with 4 passes against 3"),
    Mistake("batch_without_an_image", 3, "skipped_step", (2,), "for vision"),
    Mistake("idle_expert_leaves_the_graph", 3, "skipped_step", (2,), "rank 2 received 0 rows"),
    Mistake("stale_splits", 4, "op_mismatch", (3,), "the splits of all_to_all #7 differ", not_on=NO_PROBE),
    Mistake("no_shard_for_the_last_rank", 3, "skipped_step", (2,), "rank 2 made no pass"),
    Mistake("preempted_with_a_flag", 2, "exception", (0,), "SIGTERM, which remember (mistakes.py"),
    Mistake("saves_in_its_signal_handler", 2, "exception", (0,), "it is handling SIGTERM"),
    Mistake("thread_dies_before_its_op", 2, "exception", (1,), "dispatcher has died of KeyError: dtype"),
    Mistake("destroys_with_an_exception_in_hand", 2, "exception", (1,), "handling KeyError: 'label'"),
    Mistake("reduce_scatter_without_the_last", 2, "unknown", (1,), "never entered reduce_scatter"),
    Mistake("forgotten_breakpoint", 2, "debugger", (1,)),
    Mistake("stale_lock_file", 2, "lock", (), "fr-otel: PAUSED  "),
    Mistake("hang_after_destroy", 2, "exit_hang", (1,), "it is in hang (mistakes.py"),
    Mistake("thread_outlives_the_script", 2, "exit_hang", (1,)),
    Mistake("rank_0_prepares_the_data", 3, None, says=MOVING),
    Mistake("rank_0_loads_its_model_last", 2, None, says=MOVING),
    Mistake("rank_0_uploads_a_checkpoint_in_the_background", 2, None, says=MOVING),
    Mistake("one_island_trains_longer", 4, None, says=MOVING),
    Mistake("rank_0_works_in_a_fallback", 2, None, says=MOVING),
    Mistake("rank_0_hangs_in_a_fallback", 2, "unknown", (0,)),
    Mistake("worker_loops_for_ever", 2, None, says="its child"),
    Mistake("rank_loops_for_ever", 2, None, says="it computes"),
    Mistake("rank_0_saves_in_an_expected_function", 2, None),
    Mistake("server_without_requests", 2, "unknown", (0,), "it may yet end"),
    Mistake("rank_0_uploads_over_tcp_in_a_thread", 2, None, says="it sends"),
    Mistake("worker_fills_its_buffer_from_a_server", 2, None, says="it receives"),
    Mistake("rank_0_computes_with_the_gil", 2, None, says="it computes", ends=False),
    Mistake("rank_1_polls_for_the_work_of_rank_0", 3, None, says="some of which are moving"),
    Mistake("rank_0_works_with_a_recv_posted", 2, None, says=MOVING),
    Mistake("server_never_answers", 2, "unknown", (1,), "and no byte moves"),
]
UNDER_FRAMEWORKS = [
    Mistake("trainer_loader", 2, "data_loading", (1,), "step 103", "trainers.py"),
    Mistake("trainer_evaluation", 2, "data_loading", (1,), "[evaluation]", "trainers.py"),
    Mistake("trainer_uneven", 2, "skipped_step", (1,), "[backward]", "trainers.py"),
    Mistake("trainer_saves", 2, None, script="trainers.py"),
    Mistake("lightning_logs_on_rank_0", 2, "lone_call", (0,), "step 3", "trainers.py"),
    Mistake("lightning_loader", 2, "data_loading", (1,), "[backward]", "trainers.py"),
]
SETTINGS = {
    "FR_OTEL_EXPECTED_FUNCTIONS": "save_checkpoint,evaluate",
    "FR_OTEL_INIT_SECONDS": 120,
}


def play(launch, mistake, patience_s=PATIENCE_S):
    """The job, and the first alarm that its log got, or None."""
    healthy = mistake.cause is None
    stands = mistake.cause == "exit_hang" or mistake.job == "stale_lock_file"
    env = {**SETTINGS, "FR_OTEL_PAUSE_SECONDS": 2.5 * STALL_SECONDS if stands else 600}
    job = launch(script=mistake.script, args=[mistake.job], ranks=mistake.ranks, env=env)
    job.wait_for("the job has begun")

    def has_waited_long():
        waits = [sample.value for sample in job.metrics().find("fr_collective_pending_seconds")]
        return max(waits, default=0) > 2 * STALL_SECONDS and mistake.says in job.output

    def alarms():
        return [saved.verdict for saved in read_verdicts(job.dir) if saved.verdict.alarming]

    with contextlib.suppress(AssertionError):
        job.until(
            lambda: re.search(HEADLINE, job.output) or (healthy and has_waited_long()), "it", patience_s
        )
    return job, job.until(alarms, "the message in the folder")[0] if re.search(HEADLINE, job.output) else None
