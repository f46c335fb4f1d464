"""Plain data and its files: calls, recordings, plans and verdicts. Nothing here needs torch."""
