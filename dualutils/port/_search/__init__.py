"""Finding the torch weight behind each Flax weight, from what the two graphs compute."""
