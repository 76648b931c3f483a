"""The client of torch's worker server, which answers for a rank that holds the GIL."""

from pathlib import Path

_TIMEOUT_S = 3.0


def ask_worker_server(path: str, request: str) -> bytes | None:
    # Imported late: most agents never need it.
    import httpx

    # The socket has no TLS, and loading the certificates for it would be slow.
    transport = httpx.HTTPTransport(uds=path, verify=False)
    try:
        with httpx.Client(transport=transport, timeout=_TIMEOUT_S, trust_env=False) as client:
            response = client.post(f"http://rank/handler/{request}")
            return response.content if response.is_success else None
    except httpx.HTTPError:
        return None


def remove_socket(path: str) -> None:
    """Deletes the socket that a killed rank's server has left behind."""
    Path(path).unlink(missing_ok=True)
