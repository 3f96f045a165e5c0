"""Draft heads (MTP, EAGLE, EAGLE3): small networks that draft from the target's hidden states."""
