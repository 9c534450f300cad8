"""`distaff view`: a web page of a run, or of a `process` dump."""
