"""What others build on: as a snapshot, and as the manual's reference page."""
