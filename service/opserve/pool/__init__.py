"""The worker pool: it places jobs on local processes or Ray actors."""
