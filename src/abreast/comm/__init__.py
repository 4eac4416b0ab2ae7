"""Collectives on values, the transports under them, and the checks that keep ranks in step."""
