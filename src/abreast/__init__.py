"""Data-parallel PyTorch training in which N processes give the answer that one process gives."""
