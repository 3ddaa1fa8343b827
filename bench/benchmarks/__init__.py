"""Sandgate beside its peers, in turn, in one run. `make bench` starts it inside the lab."""
