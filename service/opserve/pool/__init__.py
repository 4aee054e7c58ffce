"""The worker pool: one scheduler, over local processes or Ray actors."""
