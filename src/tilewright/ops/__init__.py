"""The operations, a folder for each family."""
