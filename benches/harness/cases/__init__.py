"""Each module is a group of cases, and makes one table of docs/performance.md."""
