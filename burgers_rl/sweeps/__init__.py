"""Many runs at once: a grid of trials, in local processes or on a Ray cluster."""
