"""Which part of each op a rank spent waiting. Ops overlap with each other and with the rank's work."""

from fr_otel.model.record import DurationSource, Kind, Record

_MOST_RUNS = 256
_AHEAD_OPS = 64
_GPU, _MARKS, _BOUND = DurationSource.GPU, DurationSource.MARKS, DurationSource.UPPER_BOUND
_COLLECTIVE, _SEND = Kind.COLLECTIVE, Kind.SEND


class Waits:
    """Holds until when the rank's earlier ops kept it. `take` is given each op once, in order."""

    def __init__(self, since_ns: int = 0) -> None:
        # Of the last op: when those before it had ended, and when it began.
        self.last = (since_ns, since_ns)
        self._until_ns = since_ns
        self._after_exchange = False
        # For each group, the run of overlapped ops in progress: what they share, the first size, the longest.
        self._runs: dict[str, tuple[object, int | None, int]] = {}
        # If the last op was a send: its wait, and `_until_ns` without it.
        self._send: tuple[int, int] | None = None
        # The last op's duration if it was a send or recv, and its direction and peer.
        self._batch_ns = -1
        self._message: tuple[Kind, int | None] | None = None
        # For how many more ops the host is taken to run ahead of its GPU.
        self._ahead_for = 0

    def take(self, record: Record, start_ns: int, opens_step: bool) -> tuple[int, int, int]:
        """Returns the work before the op, the wait in it, and what it adds to the time lost to others."""
        kind, source, duration_ns = record.kind, record.source, record.duration_ns or 0
        added_ns = 0
        # On a GPU each send and recv of a batch has the whole batch's duration.
        in_batch = source is _GPU and kind is not _COLLECTIVE and duration_ns == self._batch_ns
        if in_batch and (kind, record.peer) == self._message:
            in_batch = False
        if self._send:
            went_on = start_ns < self._until_ns
            if source is _GPU:
                # A host that runs ahead does not show this, but a pipeline's last send is waited for.
                went_on = (went_on or self._ahead_for > 0) and not in_batch and kind is not _COLLECTIVE
            elif source is _BOUND and kind is Kind.RECV:
                # A batch: the rank waited for the send first, and the recv had ended by then.
                went_on = went_on and start_ns - self._send[1] > (self._until_ns - self._send[1]) // 4
            if went_on:
                # The rank went on while its send was open, so it did not wait for it.
                added_ns, self._until_ns = -self._send[0], self._send[1]
            self._send = None
        elif source is _GPU and not in_batch:
            self._ahead_for = _AHEAD_OPS if start_ns < self._until_ns - 1_000_000 else self._ahead_for - 1
        until_ns = self._until_ns
        self.last = until_ns, start_ns
        gap_ns, wait_ns = start_ns - until_ns, duration_ns
        if source is _GPU:
            # The host issues a device's ops long before they run, so their start times say nothing.
            gap_ns, self._until_ns = 0, start_ns + duration_ns
            wait_ns = 0 if in_batch else duration_ns
            self._batch_ns = -1 if kind is _COLLECTIVE else duration_ns
            self._message = kind, record.peer
            if kind is _SEND and not in_batch:
                self._send = wait_ns, start_ns
        elif kind is not _COLLECTIVE and (source is _BOUND or (kind is _SEND and gap_ns < 0)):
            # It had ended by the time that it was waited for, or began beside another op.
            gap_ns, wait_ns, self._until_ns = max(gap_ns, 0), 0, max(start_ns, until_ns)
        else:
            if gap_ns < 0:
                gap_ns, wait_ns = 0, max(0, duration_ns + gap_ns)
            if kind is _SEND:
                self._send = wait_ns, start_ns
            if start_ns + duration_ns > until_ns:
                self._until_ns = start_ns + duration_ns

        exchange = record.op == "all_to_all"
        if (exchange or self._after_exchange) and not opens_step:
            # Experts have uneven loads by design, so the work next to an all_to_all is held against nobody.
            if source is _GPU and exchange:
                wait_ns = 0
            added_ns += gap_ns
            gap_ns = 0
        self._after_exchange = exchange

        if kind is _COLLECTIVE:
            # Marks show what the job's stream waited for DDP's buckets, but FSDP's ops have streams apart.
            may_overlap = source is _GPU or (record.op == "all_reduce") != (source is _MARKS)
            if may_overlap and (shapes := record.payload.input_shapes) and len(shapes[0]) == 1:
                if (beyond_ns := self._beyond_its_run(record, duration_ns)) is not None:
                    gap_ns, wait_ns = 0, beyond_ns
            elif source is not _GPU and self._runs:
                self._runs.pop(record.group, None)
        return gap_ns, wait_ns, added_ns + wait_ns

    def _beyond_its_run(self, record: Record, duration_ns: int) -> int | None:
        """Returns by how much a wait exceeds the longest in its run of flat buffers, or None for the first.

        Those are DDP's buckets and FSDP's shards. The rank works on meanwhile, so one delay shows in each.
        """
        size, step = record.payload.size_bytes, record.step
        run: object
        if step is None and record.op != "all_reduce":
            return 0  # Only the step tells where a run of shards ends.
        if step is not None and (record.source is _GPU or record.op != "all_reduce"):
            run, bounded = (step, None), True
        else:
            run, bounded = (step, record.backward or record.site), record.backward is not None
        current, first_size, longest_ns = self._runs.get(record.group) or (None, None, 0)
        # Where nothing else says that a run has ended, it begins anew when its first size comes back.
        if run == current and (bounded or size != first_size):
            if duration_ns <= longest_ns:
                return 0
            self._runs[record.group] = run, first_size, duration_ns
            return duration_ns - longest_ns
        if len(self._runs) >= _MOST_RUNS:
            self._runs.clear()
        self._runs[record.group] = run, size, duration_ns
        return None
