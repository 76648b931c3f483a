"""List the hosts whose machine or network has made jobs hang or crash.

The worst host comes first. A bug in the job's code, slow data or an unknown cause never counts against a
host. An error that a bug and a bad GPU both cause counts once it has come back on that host at other steps.

It exits with 0 whatever it lists, and with 2 if the folder or the server cannot be read.

Examples:
  fr-otel hosts --since 30d
  fr-otel hosts --since 7d --min-incidents 2 --exclude
"""

import argparse
import json
import sys

from fr_otel.commands.cli.history_arguments import add_history_arguments, load_history
from fr_otel.text import is_host_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_history_arguments(parser)
    parser.add_argument(
        "--min-incidents",
        type=int,
        default=1,
        metavar="N",
        help="only hosts with this many incidents or more",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON list, with an object for each host")
    form.add_argument(
        "--exclude",
        action="store_true",
        help="print only the names, with commas between, for sbatch --exclude",
    )


def run(args: argparse.Namespace) -> int:
    # Imported late: every command's module is loaded to build the parser.
    from fr_otel.commands.history.hosts import rank_hosts
    from fr_otel.commands.history.output import host_as_json, hosts_as_text

    attempts = load_history(args)
    records = [one for one in rank_hosts(attempts, args.since or 0.0) if one.incidents >= args.min_incidents]
    if args.json:
        print(json.dumps(list(map(host_as_json, records))))
    elif args.exclude:
        for odd in (one for one in records if not is_host_name(one.host)):
            print(f"fr-otel: {odd.host!r} is left out: it is no host's name", file=sys.stderr)
        print(",".join(one.host for one in records if is_host_name(one.host)))
    elif records:
        print("\n".join(hosts_as_text(records)))
    else:
        enough = "an incident that points" if args.min_incidents <= 1 else "that many incidents that point"
        print(f"No host has {enough} at the machine or its network. Attempts read: {len(attempts)}.")
    return 0
