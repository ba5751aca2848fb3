"""Speed, as ratios to the peers in one run. `make bench` runs `python -m benchmarks`."""
