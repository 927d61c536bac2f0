"""A regime is one function that plans a layer's launches for a kind of batch. `moe/launcher.py` chooses among them."""
