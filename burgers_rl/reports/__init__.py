"""Tables and plots from scores and logs."""
