"""The real client, on a virtual clock, against a simulated server and network. See docs/testing.md."""
