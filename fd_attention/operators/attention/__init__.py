"""Attention over paged or contiguous K and V, and the write that fills the pages."""
