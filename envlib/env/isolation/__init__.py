"""Keeping one bad episode from harming the others: its task, its exceptions, its crashes and its hangs."""
