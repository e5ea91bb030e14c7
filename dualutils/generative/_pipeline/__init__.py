"""From folders, batches or a sampler, through a network, to statistics and scores."""
