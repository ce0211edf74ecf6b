"""Running the same tensor operations again and again, with less overhead than eager mode."""
