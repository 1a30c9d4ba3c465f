"""Timings of fd_attention beside its peers. Run each module with `python -m` from the repository root."""
