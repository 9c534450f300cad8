"""The tasks that ship with Distaff. Each module is an environment; its data and graders lie beside it."""
