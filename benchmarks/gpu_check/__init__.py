"""`make gpu-check`: the GPU back end against the reference, and then its speed."""
