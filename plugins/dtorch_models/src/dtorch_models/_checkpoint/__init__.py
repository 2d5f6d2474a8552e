"""Loading a checkpoint onto a mesh, and saving one from it, with no process holding it whole."""
