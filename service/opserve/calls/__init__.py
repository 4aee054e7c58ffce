"""Check a decoded request, run it on a worker and return its results, for every protocol."""
