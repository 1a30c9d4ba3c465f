"""Attention as the layers of other serving systems have it. Only nn.py imports Paddle."""
