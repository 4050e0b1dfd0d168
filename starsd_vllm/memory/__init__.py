"""The shared answers of scopes: how they are held, bounded, erased and saved.

Engines and replicas both use the `Log` in `log.py`. The rest is the service's: `scope_logs.py` has
a replica's logs of all scopes, `scopes.py` numbers the scopes and divides the capacity among them,
`erasures.py` records the orders to forget, and `store.py` saves it all in `--state-dir`.
"""
