"""Where the elements of a tensor live: meshes, placements and their normal form."""
