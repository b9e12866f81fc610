"""The ways a job can stop, each with its exit status."""


class FedassayError(Exception):
    """A job failed. The message is written for the person who started it."""

    exit_status = 1


class InputError(FedassayError, ValueError):
    """A study, data file or argument is wrong. Nothing was spent."""

    exit_status = 2


class RefusedError(FedassayError):
    """A party's budget or policy forbids the request.

    The message may travel to other parties, so it is built from public facts only.
    """

    exit_status = 3


class ProtocolError(FedassayError):
    """Another party could not be reached, or sent something other than what was agreed."""


class UnreachableError(ProtocolError):
    """A connection failed or fell silent. Trying again may work."""


class AlteredError(FedassayError):
    """Something that was hashed or signed is no longer as it was."""


class StudyWarning(UserWarning):
    """The study can run, but its guarantee is weaker than it may look."""
