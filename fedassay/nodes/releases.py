"""Everything that leaves a site or the validator.

To the coordinator, through Flower. `reply_layout` fixes each reply's fields and shapes, and the
ClientApp sends nothing else. A failure is sent as a fixed sentence or a public refusal.

    join       any party   its number in the study                       public
    train      site        its update for one round                      release `update`
    validate   validator   site values and the deviation of their noise  release `site_values`
                           the noised direction's length                 release `direction`
    spent      any party   the epsilon that it has spent                 public
    score      site        nothing
    finish     any party   nothing
    (each)     any party   a signature, and its ledger's salted head     random or public

Between a site and the validator, over mutual TLS (`exchange.py`):

    site        the protocol's version; the study's or trajectory's hash public
    validator   the noise's deviation, the fixed-point scale, and the
                noised direction's length at each scored checkpoint      release `direction`
    validator   the direction, except under `mpc`                        release `direction`
    both        under `mpc`, a nonce and shares in declared shapes       uniform

To the dealer go the study's hash, a session's name and declared shapes. The releases `count`,
`direction_clip` and `site_clip` leave only as part of the others, which they scale.

    release          noised sum of one term per patient                  L2 sensitivity
    update           clipped gradient, if sampled, at each step          [training] clip
    count            1                                                   1
    direction_clip   a vote, at each step of a bisection                 under 1
    site_clip        the same                                            under 1
    direction        gradients at all scored checkpoints, sketched if
                     asked, and then clipped as one vector               direction_clip
    site_values      values of all sites and rounds, clipped as one      site_clip

A patient with k rows has one term: the mean of the k terms that its rows would have alone.

Each term must depend on its own patient alone, rounding included: see `secure/seating.py`.
"""

import math

import numpy as np

from fedassay.arrays import Layout
from fedassay.secure.accounting import Cost, calibrate
from fedassay.secure.ledger import Allowance, Plan
from fedassay.secure.mechanisms import QUANTILE_STEPS
from fedassay.sizing import parameter_count
from fedassay.study import Study

# Gaussian mechanisms compose by adding 1 / sigma^2. These are shares of that sum, with steps.
VALIDATOR_SHARES = {
    "count": (0.02, 1),
    "direction_clip": (0.06, QUANTILE_STEPS),
    "direction": (0.50, 1),
    "site_clip": (0.06, QUANTILE_STEPS),
    "site_values": (0.36, 1),
}


def site_plan(study: Study) -> Plan:
    training = study.training
    multiplier = calibrate(
        training.epsilon,
        training.delta,
        sample_rate=training.sample_rate,
        steps=training.rounds * training.local_steps,
    )
    cost = Cost(multiplier, training.sample_rate, training.local_steps)
    return {"update": Allowance(cost, times=training.rounds)}


def validator_plan(study: Study) -> Plan:
    multiplier = calibrate(study.validation.budget, study.validation.delta)
    return {
        name: Allowance(Cost(multiplier * math.sqrt(steps / share), steps=steps))
        for name, (share, steps) in VALIDATOR_SHARES.items()
    }


def reply_layout(action: str, study: Study) -> Layout:
    """The only fields that a party may send in answer to `action`."""
    number = (np.float64, ())
    layouts: dict[str, Layout] = {
        "join": {"party": (np.int64, ())},
        "train": {"update": (np.float32, (parameter_count(study),))},
        "validate": {
            "site_values": (np.float64, (study.training.rounds + 1, len(study.sites))),
            "sd": number,
            "count_error": number,
            "direction_norm": number,
        },
        "score": {},
        "finish": {},
        "spent": {"epsilon": number},  # -1 stands for infinity.
    }
    return layouts[action]
