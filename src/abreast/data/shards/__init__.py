"""Streams of which each rank reads only its share, in one order at any number of ranks."""
