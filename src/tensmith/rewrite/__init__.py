"""Rules that replace a graph by a cheaper equivalent."""
