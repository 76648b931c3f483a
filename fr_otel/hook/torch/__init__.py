"""Every use of torch's private names. Each is found by probing for it, not by the release's number."""
