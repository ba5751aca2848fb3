"""Throwaway servers and a faulty network, all on loopback, for the tests, the benchmarks and the demo."""
