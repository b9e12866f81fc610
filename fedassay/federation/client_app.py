"""The Flower ClientApp that a site or the validator runs."""

import math
import traceback
from collections.abc import Callable
from functools import partial

import numpy as np
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from fedassay.arrays import Arrays, require_layout
from fedassay.errors import RefusedError
from fedassay.federation.messages import FAILED, MESSAGE_TYPES, REFUSED, pack, unpack
from fedassay.nodes.releases import reply_layout
from fedassay.nodes.site import Site
from fedassay.nodes.validator import Validator

Locate = Callable[[Context], Site | Validator]


def client_app(locate: Locate) -> ClientApp:
    """An app that acts as whichever party `locate` finds for its node."""
    app = ClientApp()
    for action in MESSAGE_TYPES:
        register = app.train() if action == "train" else app.query(action)
        register(partial(_handle, locate, action))
    return app


def _handle(locate: Locate, action: str, message: Message, context: Context) -> Message:
    party = locate(context)
    node, study = party.node, party.node.study
    try:
        reply = _act(party, action, unpack(message, study.digest(), "The coordinator"))
        require_layout(reply, reply_layout(action, study, node.parameters), node.title)
        return Message(pack(reply, study.digest()), reply_to=message)
    except RefusedError as refusal:
        return Message(Error(REFUSED, str(refusal)), reply_to=message)
    except Exception:
        # Flower would forward an exception's text, which can quote a record.
        node.note(traceback.format_exc())
        return Message(Error(FAILED, "The cause is in its own node.log."), reply_to=message)


def _act(party: Site | Validator, action: str, request: Arrays) -> Arrays:
    match party, action:
        case _, "join":
            return party.join()
        case _, "spent":
            epsilon = party.node.gate.spent().epsilon
            return {"epsilon": np.array(epsilon if math.isfinite(epsilon) else -1.0)}
        case Site(), "train":
            return party.train(request)
        case Site(), "score":
            return party.score(request)
        case Validator(), "validate":
            return party.validate(request)
    raise RefusedError(f"This party does not answer {action!r}.")
