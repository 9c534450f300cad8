"""Reading a task's data as people save it, without holding a large file in memory."""
