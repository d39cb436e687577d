"""Gluon toolkits, one for each generation of GPU."""
