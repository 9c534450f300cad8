"""The user's own code: importing it from files, modules and pickles, and finding its source."""
