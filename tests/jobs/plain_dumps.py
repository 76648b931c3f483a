"""train.py beside a thread that keeps saving torch's own dumps, as a job without fr-otel would have them."""

import os
import threading
import time
from pathlib import Path

import train
from torch._C import _distributed_c10d as c10d


def keep_dumping():
    rank = os.environ["RANK"]
    while True:
        time.sleep(0.3)
        for folder, dump in (("pickle", c10d._dump_fr_trace), ("json", c10d._dump_fr_trace_json)):
            Path(folder).mkdir(exist_ok=True)
            Path(f"next-{rank}").write_bytes(dump())
            os.replace(f"next-{rank}", f"{folder}/comm_lib_trace_rank_{rank}")


# A dump that is under way when the interpreter ends would abort it, so these jobs are only ever killed.
threading.Thread(target=keep_dumping, daemon=True).start()
train.main()
