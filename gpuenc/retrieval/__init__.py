"""Finding the stored vectors that are most like a query."""
