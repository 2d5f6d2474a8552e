"""What all folders share: the names of mesh dims, the kinds of layer, and the limits on sizes."""
