"""The phase of a training step, from the names that frameworks and most scripts give their functions."""

from collections.abc import Iterable

_FUNCTIONS = {
    "data": "_next_data get_batch_samples _fetch_batches synchronize_rng_states train_dataloader",
    "forward": "forward compute_loss training_step",
    "backward": "backward manual_backward",
    "optimizer": "optimizer_step clip_grad_norm_ clip_gradients",
    "evaluation": "evaluate _evaluate evaluation_loop prediction_step validate validation_step test_step "
    "_evaluation_step on_evaluation_epoch_end _on_evaluation_epoch_end gather_for_metrics",
    "checkpoint": "save_checkpoint _save_checkpoint _save_topk_checkpoint save_model save_state load_state "
    "load_checkpoint _load_from_checkpoint get_state_dict get_model_state_dict get_optimizer_state_dict",
}
PHASE_OF = {function: phase for phase, functions in _FUNCTIONS.items() for function in functions.split()}
# These have forward passes and data of their own.
_ENCLOSING = ("evaluation", "checkpoint")


def phase_of(functions: Iterable[str]) -> str:
    """Returns the phase of the step that a stack's functions show, innermost first; or nothing."""
    phases = [PHASE_OF[function] for function in functions if function in PHASE_OF]
    # A backward pass runs forward functions again, under activation checkpointing.
    inner = "backward" if "backward" in phases else phases[0] if phases else ""
    return next((phase for phase in phases if phase in _ENCLOSING), inner)
