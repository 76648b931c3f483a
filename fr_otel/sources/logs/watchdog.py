"""The lines of NCCL's watchdog, from torch 2.1 on, and those of nccl2.

They are searched with all white space taken out, so it does not matter where a line was broken or glued.
"""

import re
from collections.abc import Iterator

from fr_otel.model.record import Frame
from fr_otel.recorder.context import frames
from fr_otel.sources.logs.events import (
    Event,
    InGroup,
    Progress,
    Raised,
    Remark,
    Timeout,
    place,
    quoted,
    stamp_in,
)
from fr_otel.sources.logs.lines import Line, Squeezed

_N = r"-?\d{1,20}"
_TIMEOUT = re.compile(
    rf"Watchdogcaughtcollectiveoperationtimeout:WorkNCCL\((?:SeqNum=(?P<seq>{_N}),)?"
    rf"OpType=(?P<op>\w{{1,40}}),"
    rf"(?:NumelIn=(?P<input>{_N}),NumelOut=(?P<output>{_N}),)?"
    rf"(?:Timeout\(ms\)=(?P<timeout>{_N})\)(?:ranfor(?P<ran>{_N})mil(?:lisecondsbeforetimingout)?)?)?"
)
_NCCL2 = re.compile(
    rf"\[TC\]\[rank=(?P<position>\d{{1,7}})\](?:\[name=(?P<name>[^\]]{{1,80}})\])?"
    rf"[^\[]{{0,200}}?Operationtimedoutafter(?P<ran>{_N})ms"
)
_COUNTERS = (
    rf"astenqueued(?:NCCL)?work:(?P<enqueued>{_N}),(?:laststartedwork:(?P<started>{_N})(?:\(\w{{0,40}}\))?,)?"
    rf"lastcompleted(?:NCCL)?work:(?P<completed>{_N})"
)
_FAILED = re.compile(
    r"(?:TimeoutatNCCLwork|Exception\(eitheranerrorortimeout\)detectedbywatchdogatwork"
    rf"|failuredetectedbywatchdogatworksequenceid):(?P<failed>{_N})(?:,|PGstatus:)l{_COUNTERS}"
)
_SIGNAL = re.compile(
    r"Receiveda(?:global)?(?:dump|timeout)signal(?:duetoacollectivetimeout)?from"
    rf"(?:(?P<own>thislocalrank)|rank(?P<reporter>\d{{1,7}})|anotherrank)[^\[]{{0,120}}?[Ll]{_COUNTERS}"
)
_ERROR = re.compile(
    r"watchdogthreadterminatedwithexception:(?=CUDA|NCCL|HIP)|what\(\):(?=(?:CUDA|NCCL|HIP)error)"
    r"|CollectiveWorkNCCL\([^\[]{0,200}?\)raisedthefollowingasyncexception:(?=NCCLerror)"
)
_BEFORE_ERROR = re.compile(r"^.*(?:(?:with|async) exception|what\(\)): *")
_STUCK = re.compile(r"ProcessGroupNCCL'swatchdoggotstuckfor|Heartbeatmonitortimedout")
_STACK = re.compile(r"Stacktraceofthefailedcollective:")
_FRAME = re.compile(r"#\d{1,4} (\S{1,200}) from (.{1,500}):(\d{1,9})\s*")

# What stands before a message: the global rank, the time and source line, and the group.
_HEAD = re.compile(
    r"(?:\[rank(?P<rank>\d{1,7})\[?\]:)?(?P<stamp>\[[EWIF][^\[\]]{0,70}\])?"
    r"(?P<tag>\[(?:PG(?:ID)?(?P<id>\d{1,9})(?:\((?P<id_desc>[^\]]{0,80})\))?)?"
    r"(?:PGGUID(?P<guid>[^\]()]{1,80}?)(?:\((?P<desc>[^\]]{0,80})\))?)?Rank(?P<position>\d{1,7})\])?"
    r"(?:ProcessGroup|Processgroup|NCCL)?$"
)
_HEAD_LENGTH = 300
_BRACKET = re.compile(r"\[")
_REPEAT = re.compile(r"(exception:|what\(\):|Error:)$")


def _head(squeezed: Squeezed, found: re.Match[str]) -> re.Match[str]:
    """Tries only the last few brackets before the message, and takes the earliest that fits."""
    end = found.start()
    start = max(0, end - _HEAD_LENGTH)
    brackets = [at.start() for at in _BRACKET.finditer(squeezed.text, start, end)][-4:]
    heads = (_HEAD.match(squeezed.text, at, end) for at in (*brackets, end))
    return next(filter(None, heads))


def _quote(squeezed: Squeezed, start: int, end: int) -> str:
    first, last = squeezed.index(start), squeezed.index(end - 1)
    text = " ".join(line.whole for line in squeezed.lines[first : min(last, first + 10) + 1])
    # What is glued to its front, and the advice that every signal to dump ends with, say nothing.
    glued = start > squeezed.starts[first]
    begins = text.find(squeezed.text[start : start + 8].partition("]")[0]) if glued else 0
    return quoted(text[max(0, begins) :].partition("This is most likely")[0])


def _event(found: re.Match[str], line: int, text: str) -> Event:
    if found.re is _TIMEOUT:
        timeout_s = found["timeout"] and int(found["timeout"]) / 1000
        return Timeout(
            line=line,
            text=text,
            seq=_count(found["seq"] or "0"),
            op=found["op"],
            elements=(_count(found["input"]), _count(found["output"])) if found["input"] else None,
            timeout_s=timeout_s or None,
            ran_s=int(found["ran"] or found["timeout"] or 0) / 1000,
        )
    if found.re is _NCCL2:
        position, ran_s = int(found["position"]), int(found["ran"]) / 1000
        return Timeout(line=line, text=text, guid=found["name"], position=position, ran_s=ran_s)
    if found.re is _ERROR:
        return Raised(line=line, text=text, exception=_BEFORE_ERROR.sub("", text), fatal=True)
    if found.re is _STUCK:
        return Remark(line=line, text=text, stuck_watchdog=True)
    fields = found.groupdict()
    return Progress(
        line=line,
        text=text,
        enqueued=_count(found["enqueued"]),
        completed=_count(found["completed"]),
        started=_count(found["started"]) if found["started"] not in (None, "-1") else -1,
        failed=_count(fields["failed"]) if "failed" in fields else None,
        own_signal=bool(fields.get("own")),
        reporter=int(fields.get("reporter") or 0),
    )


def _count(text: str) -> int:
    """Reads a count. torch prints "none" as -1, signed or not."""
    return int(text) if 0 <= int(text) < 1 << 62 else 0


def _stack_after(lines: list[Line], index: int) -> tuple[Frame, ...]:
    rows = []
    for line in lines[index + 1 : index + 100]:
        if not (frame := _FRAME.fullmatch(line.text)):
            break
        rows.append(frame.groups())
    return frames(rows)


def watchdog_events(squeezed: Squeezed) -> Iterator[Event]:
    lines, text = squeezed.lines, squeezed.text
    patterns = (_TIMEOUT, _NCCL2, _FAILED, _SIGNAL, _ERROR, _STUCK, _STACK)
    latest: dict[int | None, Timeout] = {}
    errors: set[tuple[str | None, str]] = set()
    for found in sorted((m for pattern in patterns for m in pattern.finditer(text)), key=re.Match.start):
        head = _head(squeezed, found)
        index = squeezed.index(head.start())
        line = lines[index]
        rank = int(head["rank"]) if head["rank"] else line.rank
        if found.re is _STACK:
            if rank in latest:
                latest[rank].stack = _stack_after(lines, squeezed.index(found.end() - 1))
            continue
        # An error's own text follows, to the end of the line.
        end = squeezed.end_of_line(found.end()) if found.re in (_ERROR, _STUCK) else found.end()
        # A message that ends the text may have lost its last digits.
        if (
            end == len(text)
            and found.re in (_FAILED, _SIGNAL)
            and _count(found["completed"]) * 2 < _count(found["enqueued"])
        ):
            continue
        event = place(_event(found, line.number, _quote(squeezed, head.start(), end)), line)
        event.rank, event.at_s = rank, stamp_in(head["stamp"] or "")
        if isinstance(event, Raised):
            if rank is None and (head["guid"] or head["id"]) == "0":
                event.rank = int(head["position"])
            # `terminate` prints it again, without the rank's prefix.
            if not head["stamp"] and (head["tag"], event.exception[:40]) in errors:
                continue
            errors.add((head["tag"], event.exception[:40]))
        if isinstance(event, InGroup) and head["tag"]:
            event.guid, event.local_id, event.position = head["guid"], head["id"], int(head["position"])
            event.desc = head["desc"] or head["id_desc"] or ""
        if isinstance(event, Timeout):
            event.repeated = bool(_REPEAT.search(text, max(0, head.start() - 12), head.start()))
            if not event.repeated:
                latest[rank] = event
        yield event
