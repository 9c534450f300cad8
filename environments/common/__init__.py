"""What several of the shipped environments share."""
