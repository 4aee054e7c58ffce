"""From a decoded request to its results, whichever protocol it came by."""
