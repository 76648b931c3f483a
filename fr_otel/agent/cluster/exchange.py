"""One node's turns on the board: it posts, follows or leads, and learns how the whole job stands."""

import contextlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fr_otel.agent.cluster.boards import Board, FolderBoard, StoreBoard, clear
from fr_otel.agent.cluster.declared_wait import DeclaredWait
from fr_otel.agent.cluster.leadership import Leadership
from fr_otel.agent.cluster.merge_reports import Merged, Reach, ReportMerger
from fr_otel.agent.cluster.node_liveness import NodeLiveness
from fr_otel.agent.cluster.posts import (
    Head,
    LeaderState,
    Periods,
    Told,
    beat_key,
    brief,
    periods_of,
    report_key,
)
from fr_otel.agent.cluster.publisher import Publisher, Update
from fr_otel.agent.cluster.store_link import StoreLink
from fr_otel.agent.outside import Outside
from fr_otel.model.snapshot import Job, RankSnapshot

_LINGER_S = 5.0
# Ticks, and so beats, are not closer than this.
_TICK_S = 0.5


class View(NamedTuple):
    """What one turn has learned."""

    at: float
    leading: bool
    # Another node leads.
    following: bool
    leader_state: LeaderState
    # Only where this node reads all reports.
    merged: Merged | None


class _Seat(NamedTuple):
    """What belongs to one board."""

    board: Board
    publisher: Publisher
    leadership: Leadership


class Exchange:
    """Holds this node's place on the board, and its latest view. Only one thread calls it."""

    def __init__(
        self, node: int, link: StoreLink | None, on_garbage: Callable[[], None], outside: Outside
    ) -> None:
        self.view: View | None = None
        # The latest message, whichever node has told it.
        self.told: Told | None = None
        # Nothing more is to be posted or read.
        self.over = False
        self._node = node
        self._link = link
        self._clock = outside.now
        self._outside = outside
        self._on_garbage = on_garbage
        self._seat: _Seat | None = None
        self._folder: tuple[Path, Board] | None = None
        self._merger: ReportMerger | None = None
        self._store_ranks: tuple[RankSnapshot, ...] = ()
        self._declared = DeclaredWait()
        self._has_led = False
        self._left_at = math.inf
        self._due_at = 0.0

    def turn(self, update: Update, told: Told | None, watching: bool, folder: Path) -> None:
        """Posts this node's state and reads the others'.

        `told` is this node's own latest message, and `folder` its attempt's.
        """
        if told and told.number > (self.told.number if self.told else 0):
            self.told, self._due_at = told, 0.0
        now, link = self._clock(), self._link
        if now < self._due_at and not (self._seat and self._seat.publisher.is_urgent(update)):
            return
        try:
            if link and (board := link.board(update.report.job, update.agreed, self._node, now)):
                self._turn_on(board, update, watching)
                return
        except (OSError, ValueError) as error:
            assert link
            link.note_failure(error, self._node, self._clock())
        try:
            if self._folder is None or self._folder[0] != folder:
                self._folder = folder, self._outside.call(FolderBoard, folder)
            self._turn_on(self._folder[1], update, watching)
        except OSError:
            # The evidence writer reports a folder that cannot be written.
            self._folder, self.view, self.over = None, None, update.last

    def withdraw(self) -> None:
        seat, self._seat = self._seat, None
        with contextlib.suppress(OSError, ValueError):
            if seat:
                seat.board.remove([beat_key(self._node), report_key(self._node)])
            if seat and seat.leadership.leading:
                others = seat.board.get(list(map(beat_key, seat.board.nodes())))
                if not any(others):
                    clear(seat.board)

    def _sit_at(self, board: Board, now: float) -> _Seat:
        if self._seat is None or self._seat.board is not board:
            self.withdraw()
            has_store = isinstance(board, StoreBoard) and board.is_on_this_host
            leadership = Leadership(board, self._node, self._on_garbage, now)
            self._seat = _Seat(board, Publisher(board, self._node, has_store), leadership)
            if self._merger:
                self._merger.liveness.change_board()
        return self._seat

    def _turn_on(self, board: Board, update: Update, watching: bool) -> None:
        now, own, finished = self._clock(), update.report.job, update.report.finished
        _, publisher, leadership = self._sit_at(board, now)
        periods = periods_of(own, board.least_periods_s)
        untold = self.told is None or self.told.cleared or bool(self.told.message.verdict.lags)
        may_lead = not update.last and (not finished or (update.alarmed and untold))
        # The store may have gone before the others had read the message, and so may this node's next turn.
        may_lead |= self._has_led and not untold and leadership.head is None
        leadership.follow(own.ranks[0].rank == 0, may_lead, update.troubled, periods, now)
        if self._link and isinstance(board, StoreBoard):
            self._link.note_answer(self._clock())
        head, theirs = leadership.head, leadership.leader_state.told
        if theirs and theirs.number >= (self.told.number + leadership.leading if self.told else 0):
            self.told = theirs
        # Once an incident is told, nothing is urgent but an ending here.
        alert = untold and (update.troubled or bool(head and head.attentive))
        alert |= watching or any(rank.ending for rank in own.ranks)
        period_s = periods.alert_s if alert else periods.calm_s
        publisher.post(update, head, periods, max(period_s, _TICK_S), watching, now)
        self._due_at = now + 0.7 * (min(period_s, _TICK_S / (1 + alert)) if leadership.leading else period_s)

        self._has_led |= leadership.leading
        # A culprit's node reads all reports too, so that its folder has the whole incident.
        named = self.told is not None and not untold and self.told.names_any(own)
        merged = None
        if leadership.leading or watching or named or (self._has_led and finished):
            merged = self._merge(board, update, periods, period_s, leadership.leading, watching)
        else:
            self._merger = None
        if leadership.leading and merged:
            merged = self._declared.kept_in(merged, own, now)
            self._lead(board, leadership, merged, update, periods, watching)
        if isinstance(board, StoreBoard):
            self._store_ranks = leadership.leader_state.store_ranks
        self._declared.hear(leadership.leader_state, now)
        following = leadership.has_other_leader
        self.view = View(
            self._clock(), bool(merged and merged.verdict), following, leadership.leader_state, merged
        )
        if update.last:
            self._leave(board, own, now)

    def _merge(
        self, board: Board, update: Update, periods: Periods, period_s: float, leading: bool, watching: bool
    ) -> Merged:
        own, link = update.report.job, self._link
        self._merger = merger = self._merger or ReportMerger(
            NodeLiveness(self._node, self._on_garbage, self._clock), self._clock
        )
        merger.read(board, own, period_s)
        now = self._clock()
        if merger.liveness.has_backlog:
            self._due_at = 0.0
        on_store = isinstance(board, StoreBoard)
        closed = link and not on_store and link.closed_as_the_job_stopped(own, now, update.report.written_ns)
        reach = Reach(
            # The nodes of a restarted job may give it different provisional ids, and so different boards.
            all_nodes=on_store and (update.agreed or not update.is_restart),
            trusted_s=now - link.trusted_from if link else math.inf,
            lost=self._store_ranks if closed else (),
        )
        at_once = watching or any(rank.ending for rank in own.ranks)
        return merger.merge(update, periods, reach, leading=leading, at_once=at_once)

    def _lead(
        self,
        board: Board,
        leadership: Leadership,
        merged: Merged,
        update: Update,
        periods: Periods,
        watching: bool,
    ) -> None:
        assert self._merger and merged.verdict
        own, liveness = update.report.job, self._merger.liveness
        store_ranks = liveness.store_ranks(own, isinstance(board, StoreBoard) and board.is_on_this_host)
        if self._link and update.agreed and isinstance(board, StoreBoard):
            self._link.point_to(own)
        # A verdict that may lack a node's report is not passed on.
        told = self.told and self.told.message.verdict
        sure = (
            not merged.awaited or not merged.verdict.alarming or (told and told.kind is merged.verdict.kind)
        )
        verdict = brief(merged.verdict) if sure else leadership.leader_state.verdict
        wants = Head(
            self._node,
            attentive=self._merger.is_troubled(update),
            watched=watching or any(beat.watching and not beat.left for beat in liveness.beats),
            lacks_nodes=len(merged.job.ranks) < (own.world_size or 0),
            resigned=update.last,
        )
        leadership.publish(
            LeaderState(verdict, self.told, store_ranks, not merged.job.partial),
            wants,
            periods,
            self._clock(),
        )

    def _leave(self, board: Board, own: Job, now: float) -> None:
        """The leader stays a little for the others' last reports, and then removes all posts."""
        self._left_at = min(self._left_at, now)
        if self._has_led and self._merger:
            liveness = self._merger.liveness
            if all(beat.left for beat in liveness.beats) and not liveness.has_backlog:
                # Nodes that have yet to notice that the store has gone will look for the incident here.
                if isinstance(board, StoreBoard) or self.told is None or self.told.cleared:
                    clear(board)
                if self._link and isinstance(board, StoreBoard):
                    self._link.remove_pointer(own)
            elif now - self._left_at < _LINGER_S:
                return
        self.over = True
