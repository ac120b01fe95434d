"""In this third step, typed rows, arrays and ready inputs become examples."""
