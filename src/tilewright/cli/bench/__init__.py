"""`tilewright bench`: named cases, each checked and then timed beside its peers."""
