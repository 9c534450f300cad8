"""The parts of the environments that need no class: datasets, and other libraries' tasks."""
