"""Code that the benchmarks share. None of these modules is a benchmark itself."""
