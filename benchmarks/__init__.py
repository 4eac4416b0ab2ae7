"""Speed, memory and distance from one process. docs/reference/performance.md has the results."""
