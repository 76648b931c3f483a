"""Coalesced batches. Their members never finish by themselves: the closing entry has the state."""

from collections.abc import Iterable

from fr_otel.model.record import Kind
from fr_otel.recorder.entries import Entry, make_payload


def fold_batches(entries: Iterable[Entry]) -> list[Entry]:
    """Returns one recorder's entries in order, with each closing entry merged into its members.

    Sends and recvs stay one entry each. Collectives share one sequence number, so they become one entry.
    A closing entry whose members are gone is dropped: it repeats another op's sequence number.
    """
    folded: list[Entry | None] = []
    # For each group, where the unfinished entries that could be one batch stand in `folded`.
    runs: dict[int, tuple[tuple[bool, int], list[int]]] = {}
    for entry in entries:
        if entry.closes_batch:
            _close(folded, runs.pop(entry.pg_id, (None, []))[1], entry)
            continue
        if entry.retired:
            runs.pop(entry.pg_id, None)
        else:
            batch = (True, entry.seq) if entry.kind is Kind.COLLECTIVE else (False, entry.p2p_seq)
            if entry.pg_id not in runs or runs[entry.pg_id][0] != batch:
                runs[entry.pg_id] = (batch, [])
            runs[entry.pg_id][1].append(len(folded))
        folded.append(entry)
    return [entry for entry in folded if entry is not None]


def _close(folded: list[Entry | None], places: list[int], closing: Entry) -> None:
    members = [
        member._replace(
            ended_ns=closing.ended_ns,
            gpu_ns=closing.gpu_ns,
            timed=closing.timed,
            completed=closing.completed,
            retired=closing.retired,
            coalesced=True,
        )
        for place in places
        if (member := folded[place]) is not None
    ]
    if members and members[0].kind is Kind.COLLECTIVE:
        payload = make_payload(
            tuple(shape for member in members for shape in member.payload.input_shapes),
            tuple(shape for member in members for shape in member.payload.output_shapes),
            tuple(dtype for member in members for dtype in member.payload.input_dtypes),
            tuple(dtype for member in members for dtype in member.payload.output_dtypes),
        )
        op = members[0].op if closing.op == "coalesced" else closing.op
        members = [members[0]._replace(op=op, payload=payload)]
    for index, place in enumerate(places):
        folded[place] = members[index] if index < len(members) else None
