"""What the MemAgent, LongProc and punchline environments share."""
