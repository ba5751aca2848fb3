"""Tickets as rows, in PostgreSQL or SQLite."""
