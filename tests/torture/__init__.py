"""Client processes under injected faults, and a checker of what they record. See docs/testing.md."""
