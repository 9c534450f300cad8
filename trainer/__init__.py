"""The trainer process. `trainer.loop` is the place to start reading."""
