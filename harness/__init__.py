"""Code that the demo, the tests and the benchmarks share. It is no part of the package."""
