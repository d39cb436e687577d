"""What the block-sparse kernel backends share."""
