"""The control plane: what a controller and its workers send each other, and the sockets that carry it."""
