"""The MoE router and the fused experts."""
