"""Usage: mark-nodes.py NODE[,NODE...]. Keeps the job's next pods off those nodes.

A pod cannot change its successors' affinity. But they avoid any node that has one of the marker pods of
markers.yaml, which wait unscheduled until this binds one to a node. Every pod of the job may run it at once.
"""

import json
import os
import ssl
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

MARKERS = ("bad-node-1", "bad-node-2", "bad-node-3")
ACCOUNT = Path(os.environ.get("SERVICE_ACCOUNT_DIR", "/var/run/secrets/kubernetes.io/serviceaccount"))


def ask(path: str, body: object = None) -> bytes:
    """Sends a request about one of this namespace's pods to the API server."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    request = Request(
        f"{server}/api/v1/namespaces/{(ACCOUNT / 'namespace').read_text()}/pods/{path}",
        json.dumps(body).encode() if body else None,
        {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"},
    )
    trust = HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    with build_opener(ProxyHandler({}), trust).open(request, timeout=10) as response:
        return bytes(response.read())


def mark(node: str) -> bool:
    """Binds the first free marker to the node, unless one is there. Returns False if none is left."""
    for marker in MARKERS:
        try:
            ask(f"{marker}/binding", {"metadata": {"name": marker}, "target": {"name": node}})
        except HTTPError as error:
            # It is bound already.
            if error.code != 409:
                raise
        if json.loads(ask(marker))["spec"]["nodeName"] == node:
            return True
    return False


for node in sys.argv[1].split(","):
    try:
        if not mark(node):
            sys.exit(f"mark-nodes.py: {node} may be used again, since all markers are on other nodes")
    except (OSError, KeyError) as error:
        sys.exit(f"mark-nodes.py: {node} may be used again, since it cannot be marked: {error!r}")
