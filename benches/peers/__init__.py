"""The implementation of `benches/compare`.

`suites` lists the comparisons. A comparison sets runs of rnic against baseline runs, and a run is
one implementation (from `rnic`, `kernel` or `applications`) executing one workload in the
`testbed`. `rounds` executes the runs and computes the ratios, and `report` and `plot` format them.
"""
