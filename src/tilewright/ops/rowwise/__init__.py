"""What is done to one row at a time: RMS norms and rotary embeddings."""
