"""Speed, memory and distance from one process. docs/performance.md has the results."""
