"""The bookkeeping of a serving loop: who owns which page, and a step's metadata. It runs on the host."""
