"""What `host new-plugin` writes: for each kind, a plugin and its tests, named `my_plugin`."""
