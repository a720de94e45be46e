"""What each matmul means, as a function of pure TOSA."""
