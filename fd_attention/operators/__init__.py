"""The operators, each declared once as a core.operator.Operator, and their public functions."""
