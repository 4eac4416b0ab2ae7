"""Let people see their run: `check`, `trace` and `doctor`.

Each has a half that runs in the ranks, and a half that runs in the command and needs no torch.
An ordinary run imports none of it.
"""
