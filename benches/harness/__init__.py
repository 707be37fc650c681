"""hostgather beside its peers. Run it through benches/run."""
