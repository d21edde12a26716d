"""Benchmarks Porthole against other proxies. `./dev bench` builds everything and runs this package."""
