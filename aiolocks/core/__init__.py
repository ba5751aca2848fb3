"""All that decides what becomes of a ticket. It is given the time and events, and does no I/O."""
