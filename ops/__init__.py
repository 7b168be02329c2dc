"""Each op's plain torch reference, its gradient, and the choice of a kernel for it."""
