"""From a fitted program to the text of `model.py`, and the weights under the names that it gives them."""
