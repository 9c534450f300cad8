"""Fingerprints of the data that an environment reads, by which a resume notices a change."""
