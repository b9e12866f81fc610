"""Named arrays as Flower messages, under a header of a few byte strings."""

from dataclasses import dataclass

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedassay.arrays import Arrays
from fedassay.errors import RefusedError

MESSAGE_TYPES = {
    "join": "query.join",
    "train": "train",
    "validate": "query.validate",
    "score": "query.score",
    "spent": "query.spent",
    "finish": "query.finish",
}
FAILED, RETRY, REFUSED = 1001, 1002, 1003


@dataclass(frozen=True)
class Envelope:
    """In a reply, `head` is the sender's ledger head, and the sender signs it and the arrays.

    In a request it is the newest head that the coordinator has from the receiver.
    """

    arrays: Arrays
    head: bytes
    signature: bytes = b""
    head_signature: bytes = b""


def pack(envelope: Envelope, study: str) -> RecordDict:
    """`study` is the study's digest, which both ends check on every message."""
    header = {**vars(envelope), "study": study}
    arrays = ArrayRecord({name: Array(array) for name, array in header.pop("arrays").items()})
    return RecordDict({"arrays": arrays, "header": ConfigRecord(header)})


def unpack(message: Message, study: str, sender: str) -> Envelope:
    try:
        header = dict(message.content.config_records["header"])
        same_study = header.pop("study") == study
        arrays = {
            name: array.numpy() for name, array in message.content.array_records["arrays"].items()
        }
        fields = {name: value for name, value in header.items() if isinstance(value, bytes)}
        envelope = Envelope(arrays, **fields)
        if len(fields) != len(header) or len(message.content) != 2 or len(envelope.head) != 32:
            raise ValueError
    except (KeyError, TypeError, ValueError, EOFError, MemoryError):
        raise RefusedError(f"{sender} sent a message with other fields than agreed.") from None
    if not same_study:
        raise RefusedError(f"{sender} is running a different study.")
    return envelope
