"""One self-contained HTML page per party, each built from that party's folder alone."""
