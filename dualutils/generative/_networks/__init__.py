"""The networks that turn images into features: Inception and DINOv2."""
