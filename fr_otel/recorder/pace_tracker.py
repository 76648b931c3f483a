"""From a rank's finished ops to its Pace: how long it waited for others, and before which ops it worked."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median

from fr_otel.model.pace import SLOTS_SHOWN, Basis, Pace, Slot
from fr_otel.model.record import DurationSource, Frame, Kind, Record, Status
from fr_otel.recorder.lanes import Mark, Marks
from fr_otel.recorder.loading import Loading
from fr_otel.recorder.overlap import Waits
from fr_otel.recorder.passes import ALL_WAIT
from fr_otel.recorder.step_log import OnStep, StepLog

_MOST_GROUPS = 64
_MOST_SLOTS = 128
_MOST_PARTNERS = 16
_LANES_SHOWN = 4
_SLOT_SAMPLES = 24
# A group that is used more rarely holds checkpoints and evaluations, where one rank works by design.
_RARE_STEPS = 8
_RARE_NS = 10_000_000_000
# How often each back end looks for ops that have ended. For the others it is up to a second.
_TICKS_S = {"nccl": 0.1, "gloo": None}

_HOST, _GPU, _MARKS = DurationSource.HOST, DurationSource.GPU, DurationSource.MARKS
_ON_HOST, _ON_GPU, _BY_ARRIVAL = Basis.HOST, Basis.GPU, Basis.ARRIVAL
_COLLECTIVE, _DONE = Kind.COLLECTIVE, Status.DONE
_SlotKey = tuple[str, str, int | None, bool, Frame | None]


def _never_timed(_start_ns: int) -> None:
    return None


class PaceTracker:
    """Holds one rank's waits and steps. `add` runs for every op, so it leaves most of the work to `pace`."""

    def __init__(
        self,
        wait_of: Callable[[int], tuple[int, int] | None] = _never_timed,
        blocks: bool = True,
        on_step: OnStep | None = None,
    ) -> None:
        """Starts with no ops. `wait_of` is as `Gpu.wait_of`.

        Without `blocks` there are only steps, and no lanes or slots.
        """
        self._blocks = blocks
        self.steps = StepLog(on_step)
        self.loading = Loading()
        self._wait_of = wait_of
        self._waits, self._gpu_waits = Waits(), Waits()
        self._groups: dict[str, Marks] = {}
        # For each slot, its latest ops: (start, the gap before it, its wait).
        self._slots: dict[_SlotKey, deque[tuple[int, int, int]]] = {}
        # On NCCL only sampled ops have a site. The others get that of ops like them, if those have just one.
        self._sites: dict[tuple[object, ...], Frame | None] = {}
        self._partners: dict[int, int] = {}
        self._origin_ns = self._latest_ns = self._waited_ns = 0
        self._step: int | None = None
        self._steps_seen = self._arrived_ns = 0
        self._step_lengths: deque[int] = deque(maxlen=31)
        self._probed = self._changed = False
        # The latest ops, by how they were timed. Halved now and then.
        self._on_host = self._on_gpu = self._untimed = 0
        self._tick_s: float | None = None
        self._pace: Pace | None = None

    def add(self, record: Record, group_size: int) -> None:
        (
            group, op, seq, kind, status, start_ns, duration_ns, source, payload, backend, _, peer, _, called,
            _, _, step, site, _, _, _, _,
        ) = record  # fmt: skip
        if status is not _DONE or group_size == 1:
            return
        self._changed = True
        if self._origin_ns and start_ns > self._latest_ns:
            self._latest_ns = start_ns
        elif start_ns < self._latest_ns - 60_000_000_000 or not self._origin_ns:
            # The first op, or the wall clock was set back.
            self._origin_ns = self._origin_ns or start_ns
            self._latest_ns = start_ns
            self._waits = Waits(start_ns)
        opens_step = step != self._step and start_ns >= self._latest_ns and self._begin(step, start_ns)

        # The probe bounds an op that had ended before it was waited for, and that is close enough.
        measured = True
        if source is _HOST or (self._probed and backend == "gloo"):
            self._on_host += 1
            self._probed = self._probed or backend == "gloo"
        elif source is _GPU:
            self._on_gpu += 1
        else:
            measured = False
            self._untimed += 1
            self._tick_s = _TICKS_S.get(backend, 1.0)
        duration_ns = duration_ns or 0
        waits = self._waits
        gap_ns, wait_ns, added_ns = waits.take(record, start_ns, opens_step)
        self._waited_ns += added_ns
        exchange, size = op == "all_to_all", payload.size_bytes
        part = group, called or op, None if exchange else size, opens_step
        if site is None:
            site = self._sites.get(part)
        elif backend != "gloo" and record.backward is None:
            self._note_site(part, site)
        if measured:
            basis = _ON_GPU if source is _GPU else _ON_HOST
            self.steps.add(record, group_size, basis, waits.last, added_ns, (site, wait_ns))
        elif timed := self._wait_of(start_ns):
            wait = record._replace(duration_ns=timed[1], source=_MARKS)
            _, stood_ns, added_ns = self._gpu_waits.take(wait, timed[0], opens_step)
            self.steps.add(wait, group_size, Basis.MARKS, self._gpu_waits.last, added_ns, (site, stood_ns))
        elif op != "send":
            # Marks do not time a send in a batch, which the GPU seldom waits for.
            self.steps.add(record, group_size, _BY_ARRIVAL, waits.last, 0, (site, 0))

        if kind is not _COLLECTIVE and (len(self._partners) < _MOST_PARTNERS or peer in self._partners):
            self._partners[-1 if peer is None else peer] = start_ns
        if not self._blocks:
            return

        marks = None
        if kind is _COLLECTIVE:
            marks = self._groups.get(group) or self._new_group(group)
            marks.ops += 1
            marks.last_ns = start_ns
        key = (*part, site)
        samples = self._slots.get(key)
        if samples is None:
            samples = self._new_slot(key)
        samples.append((start_ns, gap_ns, wait_ns))

        if marks is not None:
            if op in ALL_WAIT:
                marks.here_ns += wait_ns
                if opens_step:
                    marks.first_ops_ns += duration_ns
                if exchange:
                    marks.exchanges = True
            if not seq % marks.stride:
                totals = self._waited_ns, marks.here_ns, marks.first_ops_ns, self._arrived_ns, marks.ops
                end_ns = start_ns if source is _GPU else start_ns + duration_ns
                marks.add(Mark(seq, end_ns, self._steps_seen, self._step, *totals))

    def _note_site(self, part: tuple[object, ...], site: Frame) -> None:
        if len(self._sites) >= 8 * _MOST_SLOTS:
            self._sites.clear()
        self._sites[part] = site if self._sites.get(part, site) == site else None

    def _begin(self, step: int | None, start_ns: int) -> bool:
        if self._step is not None and start_ns > self._arrived_ns:
            self._step_lengths.append(start_ns - self._arrived_ns)
        self._step, self._arrived_ns = step, start_ns
        self._steps_seen += 1
        return step is not None

    def _new_group(self, group: str) -> Marks:
        if len(self._groups) >= _MOST_GROUPS:
            # A job that makes groups without end must not push out the ones that it trains on.
            alive = self._latest_ns - self._rare_ns()
            order = sorted(self._groups.items(), key=lambda item: (item[1].last_ns > alive, item[1].ops))
            self._groups = dict(order[_MOST_GROUPS // 2 :])
        marks = self._groups[group] = Marks()
        return marks

    def _new_slot(self, key: _SlotKey) -> deque[tuple[int, int, int]]:
        if len(self._slots) >= _MOST_SLOTS:
            order = sorted(self._slots.items(), key=lambda item: (len(item[1]), item[1][-1][0]))
            self._slots = dict(order[_MOST_SLOTS // 2 :])
        samples = self._slots[key] = deque(maxlen=_SLOT_SAMPLES)
        return samples

    def _step_ns(self) -> float | None:
        return median(self._step_lengths) if self._step is not None and self._step_lengths else None

    def _rare_ns(self) -> float:
        step_ns = self._step_ns()
        return _RARE_NS if step_ns is None else max(_RARE_STEPS * step_ns, 200_000_000)

    def pace(self) -> Pace | None:
        """Returns the pace once there is a whole step or block. It changes only when ops are added."""
        if self._changed:
            self._changed = False
            self._pace = self._summarize()
        return self._pace

    def _summarize(self) -> Pace | None:
        basis = self._basis()
        rare_ns = self._rare_ns()
        self._partners = {p: at for p, at in self._partners.items() if self._latest_ns - at < 100 * rare_ns}
        self._slots = {k: ops for k, ops in self._slots.items() if self._latest_ns - ops[-1][0] < 2 * rare_ns}
        in_use = [
            (spacing_ns, group, marks)
            for group, marks in self._groups.items()
            if len(marks.marks) > 1
            and (marks.here_ns or marks.exchanges or basis is Basis.ARRIVAL)
            and (spacing_ns := _spacing_ns(marks.marks)) < rare_ns
            and self._latest_ns - marks.last_ns < 2 * rare_ns
        ]
        steps = self.steps.summary()
        if not (in_use or steps):
            return None
        in_use.sort(key=lambda lane: lane[:2])
        step_ns = self._step_ns()
        return Pace(
            basis,
            tuple(marks.lane(group, basis, self._origin_ns) for _, group, marks in in_use[:_LANES_SHOWN]),
            self._busiest_slots(),
            None if step_ns is None else step_ns / 1e9,
            0.0 if basis is Basis.ARRIVAL else self._waited_ns / 1e9,
            tuple(sorted(self._partners)),
            self._tick_s if basis is Basis.ARRIVAL else None,
            self._origin_ns,
            steps,
            self.loading.share,
        )

    def _basis(self) -> Basis:
        """Returns how ops are timed. A few untimed waits would pass for work, and so spoil the rest."""
        total = self._on_host + self._on_gpu + self._untimed
        basis = Basis.GPU if 10 * self._on_gpu > total else Basis.HOST
        if 10 * self._untimed > total:
            basis = Basis.ARRIVAL
        if total > 2000:
            self._on_host //= 2
            self._on_gpu //= 2
            self._untimed //= 2
        return basis

    def _busiest_slots(self) -> tuple[Slot, ...]:
        slots = []
        for key, samples in self._slots.items():
            starts, gaps, waits = zip(*samples, strict=True)
            if len(starts) >= _SLOT_SAMPLES // 3 and starts[-1] > starts[0]:
                per_ns = (len(starts) - 1) / (starts[-1] - starts[0])
                shares = (round(_usual(values) * per_ns, 4) for values in (gaps, waits))
                slots.append(Slot(*key, next(shares), next(shares), round(per_ns * 1e9, 3)))
        by_gap = sorted(slots, key=lambda slot: -slot.before)[:SLOTS_SHOWN]
        by_wait = sorted(slots, key=lambda slot: -slot.inside)[:SLOTS_SHOWN]
        first = [slot for slot in slots if slot.opens_step][:1]
        return tuple(dict.fromkeys((*first, *by_gap, *by_wait)))


def _spacing_ns(marks: Sequence[Mark]) -> float:
    """Returns the usual time from one of the group's ops to the next."""
    return median((new.at_ns - old.at_ns) / (new.seq - old.seq) for old, new in pairwise(marks[-8:]))


def _usual(values: Sequence[int]) -> float:
    """Returns the mean without the two largest, which may be hiccups."""
    return sum(sorted(values)[:-2]) / (len(values) - 2)
