"""Where this process stands in its job, and how many cores it has.

Nothing here imports torch or sends a packet.
"""
