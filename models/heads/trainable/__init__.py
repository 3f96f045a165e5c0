"""DSpark and EAGLE3 in plain torch, with gradients. They compute what the served heads do, from the same tensors."""
