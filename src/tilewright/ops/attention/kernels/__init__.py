"""What attention's kernel backends share."""
