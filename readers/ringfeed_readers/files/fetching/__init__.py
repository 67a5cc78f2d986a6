"""Reading an object of a store through ranged requests, in order or at random."""
