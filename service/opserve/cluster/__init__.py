"""The pool on a Ray cluster. The front end loads `pool`, `remote` and `messages`, and no Ray."""
