"""Before a run: drafting a study, checking it, and saying what to expect."""
