"""Attacks on a simulated copy of a study, through the code that makes its real releases."""
