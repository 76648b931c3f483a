"""What each of torch's calls that make groups means for the rank."""

import threading
from typing import Any

from fr_otel.hook import following, introduction, store
from fr_otel.hook.groups import backends_of_group, is_nccl
from fr_otel.hook.guard import guarded
from fr_otel.hook.rank import Init, Rank
from fr_otel.hook.torch import new_groups, shared_groups
from fr_otel.hook.torch.state import default_store, tables


def _known(number: object) -> int | None:
    return number if isinstance(number, int) and number >= 0 else None


class GroupEvents:
    """The listener of `patches`. A forked child gives it a rank of its own."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank

    @guarded("starting")
    def rendezvous_begins(self, arguments: dict[str, Any]) -> None:
        if tables().default_pg is None:
            self.rank.drop_implied_world()
            point = introduction.meeting_point(arguments.get("url"))
            init = Init(point, _known(arguments.get("rank")), _known(arguments.get("world_size")))
            self.rank.enter(init, arguments.get("timeout"))

    @guarded("following groups")
    def group_begins(self, arguments: dict[str, Any]) -> None:
        if shared_groups.is_shared(arguments):
            self.shared_begins(shared_groups.of_helper(arguments))
            return
        ranks = arguments["global_ranks_in_group"]
        if tables().default_pg is None:
            if str(arguments["backend"]) == "fake":
                return
            self.rank.drop_implied_world()
            given, ranks = arguments["store"], range(_known(arguments["group_size"]) or 0)
            if not self.rank.init:
                point, rank = introduction.meeting_point(None, given), _known(arguments["group_rank"])
                self.rank.enter(Init(point, rank, len(ranks) or None, given), arguments.get("timeout"))
            if (
                self.rank.live()
                and self.rank.attempt
                and self.rank.attempt.world.inits == 1
                and len(ranks) > 1
            ):
                store.announce_new_attempt(given)
        if (session := self.rank.live()) and self.rank.attempt:
            following.group_begins(session, arguments, ranks, self.rank.attempt.place.rank)

    @guarded("following groups")
    def group_ends(self, arguments: dict[str, Any], group: Any) -> None:
        new_groups.adding_ends()
        if session := self.rank.live():
            session.groups.created(arguments["group_name"], group)
            self.split_ends()
            if self.rank.init and self.rank.init.is_implied and self.rank.attempt and group is not None:
                following.follow_training(session, self.rank.attempt.settings)
            self.group_registered()

    @guarded("following groups")
    def shared_begins(self, group: shared_groups.Begun) -> None:
        """A process may have no other group. It then has its launcher's rank, or is a world of one rank."""
        if not (self.rank.init or self.rank.attempt):
            rank, size = (None, None) if self.rank.start else (0, 1)
            self.rank.enter(Init(introduction.meeting_point(None), rank, size, is_implied=True), None)
            if (session := self.rank.live()) and (attempt := self.rank.attempt):
                # A library may make its groups on a thread of its own.
                session.trains_on(threading.main_thread().ident or 0)
                attempt.agree(None, session.report_soon)
                attempt.world.is_ready = True
        if session := self.rank.live():
            new_groups.adding_begins()
            session.groups.creating_shared(*group)
            session.report_soon()

    @guarded("following groups")
    def group_registered(self) -> None:
        if (session := self.rank.live()) and self.rank.attempt and self.rank.attempt.world.is_ready:
            following.follow_calls(session, self.rank.attempt.settings)

    @guarded("following groups")
    def split_begins(self, parent: Any) -> None:
        if (session := self.rank.live()) and is_nccl(backends_of_group(parent)):
            session.unrecorded.split_begins(parent.group_name, "split_group")

    @guarded("following groups")
    def split_ends(self) -> None:
        if session := self.rank.live():
            kept_gil = session.unrecorded.keeps_gil
            session.unrecorded.split_ends()
            if kept_gil:
                session.report_now()

    @guarded("starting")
    def default_group_changed(self, group: Any) -> None:
        if group is None:
            self.rank.destroyed()
        elif str(tables().pg_map.get(group, (None, None))[0]) != "fake":
            given = default_store()
            if not self.rank.init:
                self.rank.enter(
                    Init(introduction.meeting_point(None, given), group.rank(), group.size(), given), None
                )
            self.rank.initialized(given)
