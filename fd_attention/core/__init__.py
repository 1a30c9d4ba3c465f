"""The operations on tensors. Nothing here knows a serving engine."""
