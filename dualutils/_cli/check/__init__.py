"""`dualutils check`: every utility, on each backend and device here, against float64 results."""
