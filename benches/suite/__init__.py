"""Measures Porthole beside its peers. `./dev bench` builds all that this needs, and runs it."""
