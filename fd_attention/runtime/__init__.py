"""Compiling, choosing and loading kernels, and the few calls into a framework."""
