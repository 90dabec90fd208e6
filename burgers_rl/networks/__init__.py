"""The actor and its built-in network, the critics, and the optimiser that trains them."""
