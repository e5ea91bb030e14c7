"""The one pass over the logits, which the losses, the audit and the metrics all read."""
