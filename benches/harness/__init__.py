"""Times hostgather beside its peers. `benches/run` starts it, and `case.py` says how to add a case."""
