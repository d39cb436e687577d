"""What every operation stands on. Nothing here knows a particular operation."""
