"""The commands of `python -m fd_attention`. Each has add_arguments() and run(), which gives the status."""
