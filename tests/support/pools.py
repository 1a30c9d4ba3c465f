"""Sequences at the stages of their life in a pool."""

import fd_attention as fda


def reserved(pool, tokens, count=None, **options):
    pool.reserve(sequence := fda.PagedSequence(tokens), count, **options)
    return sequence


def computed(pool, tokens, count=None):
    sequence = reserved(pool, tokens)
    fda.Step([sequence], None if count is None else [count]).commit()
    return sequence
