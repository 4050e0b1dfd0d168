"""What the benchmarks are built from. None of these is a program."""
