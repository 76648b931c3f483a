"""The error for input that cannot be used."""


class InputError(Exception):
    """A file, folder, address or argument cannot be used. The message names it and the cause."""


class SeveralRunsError(InputError):
    """No run was named, and several are alive."""
