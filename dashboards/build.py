"""Writes the dashboards' JSON: `python -m dashboards.build`."""

import json
import warnings
from pathlib import Path

with warnings.catch_warnings():
    # The SDK prefers Grafana's second format, which releases before 12 cannot import.
    warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
    from grafana_foundation_sdk.builders.dashboard import Dashboard
    from grafana_foundation_sdk.cog.encoder import JSONEncoder

    from dashboards.source import run, runbooks, runs, trace

FOLDER = Path(__file__).parent


def _as_json(board: Dashboard) -> str:
    plain = json.loads(JSONEncoder().encode(board.build()))
    # The SDK gives panels no ids by itself, and Grafana tells them apart by those.
    for number, panel in enumerate(plain["panels"], 1):
        panel["id"] = panel.get("id") or number
    # It also tucks every link into a menu, and has no way to leave that out.
    for link in plain["links"]:
        del link["placement"]
    return json.dumps(plain, indent=2, sort_keys=True, ensure_ascii=False) + "\n"


def files() -> dict[Path, str]:
    boards = {"runs.json": runs.build(), "run.json": run.build(), "runbooks.json": runbooks.build()}
    boards |= {f"{store}/trace.json": trace.build(store) for store in trace.STORES}
    return {FOLDER / name: _as_json(board) for name, board in boards.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")
