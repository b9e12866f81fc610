"""Leave-one-out: `value_i = U(everybody) - U(everybody but i)`."""

import numpy as np

from fedassay.valuation.games.core import Game, Plan, Values


def leave_one_out(game: Game) -> Plan:
    return Plan(
        lambda player: game.everybody - game(np.arange(game.players) != player),
        Values.exactly,
        count=game.players,
    )
