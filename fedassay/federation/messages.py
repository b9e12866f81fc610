"""Named arrays as Flower messages."""

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedassay.arrays import Arrays
from fedassay.errors import ProtocolError

MESSAGE_TYPES = {
    "join": "query.join",
    "train": "train",
    "validate": "query.validate",
    "score": "query.score",
    "spent": "query.spent",
}
FAILED, REFUSED = 1001, 1003


def pack(arrays: Arrays, study: str) -> RecordDict:
    """`study` is the study's digest, which both ends check on every message."""
    record = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    return RecordDict({"arrays": record, "header": ConfigRecord({"study": study})})


def unpack(message: Message, study: str, sender: str) -> Arrays:
    try:
        same_study = message.content.config_records["header"]["study"] == study
        arrays = {
            name: array.numpy() for name, array in message.content.array_records["arrays"].items()
        }
    except (KeyError, TypeError, ValueError, EOFError):
        raise ProtocolError(f"{sender} sent a malformed message.") from None
    if not same_study:
        raise ProtocolError(f"{sender} is running a different study.")
    return arrays
