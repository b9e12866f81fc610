"""Randomness, mechanisms, the ledger and its gate, channels and secure products."""
