"""The output layer and its loss."""
