"""The environments that ship with Distaff. `NAME.py` has its data and graders in `NAME_tasks/`.

Those that run other people's tasks have their parts in `ready_made/`.
"""

from envlib.compat.importer import keep_old_names

keep_old_names(__name__)
