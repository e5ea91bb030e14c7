"""The machinery that the topics share. It imports none of them."""
