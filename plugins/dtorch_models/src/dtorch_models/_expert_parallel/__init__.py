"""Expert parallelism: the `ep` dim places the experts of a mixture, and tokens travel to them."""
