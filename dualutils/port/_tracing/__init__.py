"""Recording what a torch model and a Flax model compute, as graphs of one kind."""
