"""Cooperative games: one file per method, for any utility over boolean masks of the players."""
