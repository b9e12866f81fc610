"""Why a model said what it did about one record, which the model's holder never sees.

A client asks, and a holder answers. All that leaves the client is in two modules:

    protocol    to the holder and the dealer: sizes, the study's terms, and masked or encrypted rows
    forms       to anyone: a noised release, through the client's ledger
"""
